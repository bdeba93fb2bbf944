// The header's links and logout button, in #menu. It also sets the role that base.css hides controls by.

import { ROOT_URL, requestJson, startPolling } from "./api.js";
import { getElement, html, updateChildren } from "./dom.js";

const SESSION_INTERVAL_MS = 60000;
const COUNT_INTERVAL_MS = 3000;
let session, unacknowledgedCount, hasCameras;

function buildLink(path, ...content) {
  const url = new URL(path, ROOT_URL);
  const currentPath = getElement("stage") ? "live" : getElement("tiles") ? "overview" : null;
  return path !== currentPath && url.pathname !== location.pathname && html("a", { class: "button", href: url }, content);
}

async function logOut() {
  await requestJson(new URL("api/session", ROOT_URL), "DELETE");
  location.assign(new URL("page/login.html", ROOT_URL));
}

function showMenu() {
  const count = unacknowledgedCount > 0 && html("b", { class: "pill", "data-level": "warning" }, `${unacknowledgedCount} new`);
  updateChildren(
    getElement("menu"),
    buildLink("overview", "Overview"),
    hasCameras && buildLink("live", "Live view"),
    buildLink("page/incidents.html", "Incidents", count),
    buildLink("page/report.html", "Reports"),
    session?.role === "admin" ? buildLink("page/admin.html", "Admin") : session?.kind === "user" && buildLink("page/admin.html", "Account"),
    session?.has_session && html("button", { onclick: logOut }, `Log out ${session.name}`),
  );
}

/** Return the `name`, `role` and `kind` of whoever is logged in. */
export async function refreshSession() {
  session = await requestJson(new URL("api/session", ROOT_URL));
  document.body.dataset.role = session.role;
  showMenu();
  return session;
}

startPolling(refreshSession, SESSION_INTERVAL_MS);
startPolling(async () => {
  if (!session) await refreshSession();
  hasCameras ??= Object.keys((await requestJson(new URL("api/status", ROOT_URL))).cameras).length > 0;
  const response = await requestJson(new URL("api/incidents?limit=1&evidence=0", ROOT_URL));
  unacknowledgedCount = response.unacknowledged_count;
  showMenu();
}, COUNT_INTERVAL_MS);
