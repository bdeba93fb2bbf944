// Receivers of notifications, users, API tokens, one's own password, and the audit log.

import { requestJson, startPolling } from "./api.js";
import { bindForm, getElement, html, updateChildren } from "./dom.js";
import { formatTime } from "./format.js";
import { refreshSession } from "./menu.js";

const ROLES = ["viewer", "operator", "admin"];
const SLOW_TIMEOUT_MS = 60000;
const resetDialog = getElement("reset-dialog");
const testResults = new Map();
let resetName;

const formatDate = (text) => formatTime(new Date(text), { day: true });
const buildRoleOptions = (selected) => ROLES.map((role) => html("option", { selected: role === selected }, role));
const showError = (error) => (getElement("problem").textContent = error?.message ?? "");
const showRows = (id, rows, hint) => updateChildren(getElement(id), rows.length ? rows : html("li", { class: "hint" }, hint));
const getAccountPath = (name) => `users/${encodeURIComponent(name)}`;

async function sendChange(path, method, body) {
  try {
    showError(null);
    return await requestJson(`../api/${path}`, method, body, {}, SLOW_TIMEOUT_MS);
  } finally {
    refreshPage().catch(showError);
  }
}

async function testReceiver(name) {
  testResults.set(name, { text: "Sending…" });
  refreshPage().catch(showError);
  await sendChange(`notifications/${name}/test`, "POST").then(
    () => testResults.set(name, { text: "The test was delivered.", level: "normal" }),
    (error) => testResults.set(name, { text: `The test failed: ${error.message}`, level: "critical" }),
  );
}

function buildReceiverRow({ name, problem, waiting, last_delivery: lastDelivery, ...settings }) {
  const summary = [
    `${settings.cameras.join(", ") || "All cameras"}, from ${settings.min_level} up${settings.faults ? ", and faults" : ""}`,
    settings.escalate_after_s > 0 && `only if not acknowledged in ${settings.escalate_after_s} s`,
    waiting > 0 && `${waiting} waiting`,
    lastDelivery && `last delivery ${formatDate(lastDelivery)}`,
  ];
  const result = testResults.get(name);
  return html(
    "li",
    {},
    html(
      "span",
      { class: "text" },
      name,
      html("small", {}, summary.filter(Boolean).join("; ")),
      problem && html("small", { "data-level": "critical" }, problem),
      result && html("small", { "data-level": result.level, role: "status" }, result.text),
    ),
    html("button", { "aria-label": `Test ${name}`, onclick: () => testReceiver(name) }, "Test"),
  );
}

function buildAccountRow({ name, role, kind }) {
  const changeRole = ({ target }) => {
    sendChange(getAccountPath(name), "PATCH", { role: target.value }).catch((error) => {
      target.value = role;
      showError(error);
    });
  };
  const openResetDialog = () => {
    resetName = name;
    resetDialog.querySelector("span").textContent = `New password for ${name}`;
    resetDialog.showModal();
  };
  const removeAccount = () => confirm(`Remove ${name}?`) && sendChange(getAccountPath(name), "DELETE").catch(showError);
  return html(
    "li",
    {},
    html("span", { class: "text" }, name),
    html("select", { "aria-label": `Role of ${name}`, onchange: changeRole }, buildRoleOptions(role)),
    kind === "user" && html("button", { "aria-label": `Set the password of ${name}`, onclick: openResetDialog }, "Password"),
    html("button", { class: "danger", "aria-label": `Remove ${name}`, onclick: removeAccount }, "Remove"),
  );
}

function buildAuditRow({ time, user, address, action, status, details }) {
  const origin = [formatDate(time), user ?? "not logged in", address].filter(Boolean).join(", ");
  return html(
    "li",
    {},
    html("span", { class: "text" }, html("small", {}, origin), action, details && html("small", {}, details)),
    status >= 400 && html("span", { class: "pill", "data-level": "critical" }, `failed ${status}`),
  );
}

async function refreshPage() {
  const { role, kind } = await refreshSession();
  getElement("account").hidden = kind !== "user";
  if (role !== "admin") return;
  const { notifications } = await requestJson("../api/notifications");
  showRows("receivers", notifications.map(buildReceiverRow), "None. Add [notifications.NAME] to the config, and restart.");
  const { users } = await requestJson("../api/users");
  const listRows = (accountKind) => users.filter((user) => user.kind === accountKind).map(buildAccountRow);
  showRows("users", listRows("user"), "None. With the first user, everyone has to log in, so add an admin first.");
  showRows("tokens", listRows("token"), "None. Give one to each program that uses this device.");
  showRows("audit", (await requestJson("../api/audit")).entries.map(buildAuditRow), "Nothing has been changed.");
}

for (const select of document.querySelectorAll("select[name=role]")) select.append(...buildRoleOptions());
bindForm(getElement("add-user"), (values) => sendChange("users", "POST", values));
bindForm(getElement("add-token"), async (values) => {
  getElement("new-token").querySelector("code").textContent = (await sendChange("tokens", "POST", values)).token;
  getElement("new-token").hidden = false;
});
bindForm(getElement("change-password"), async (values) => {
  getElement("password-changed").hidden = true;
  await sendChange("session/password", "PUT", values);
  getElement("password-changed").hidden = false;
});
bindForm(resetDialog.querySelector("form"), async (values) => {
  await sendChange(getAccountPath(resetName), "PATCH", values);
  resetDialog.close();
});
resetDialog.querySelector("[type=button]").addEventListener("click", () => resetDialog.close());
startPolling(() => refreshPage().catch(showError), 3000);
