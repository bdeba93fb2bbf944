// The login form. A display without a keyboard opens it with "#token=…" instead.

import { ROOT_URL, requestJson } from "./api.js";
import { bindForm, getElement } from "./dom.js";

const form = getElement("login");

async function logIn({ name, password, remember }) {
  await requestJson(new URL("api/session", ROOT_URL), "POST", { name, password, remember: Boolean(remember) });
  // The prefix keeps the destination on this device.
  const next = new URLSearchParams(location.search).get("next") ?? "";
  location.replace(`${ROOT_URL}${next}${location.hash}`);
}

bindForm(form, logIn);
const token = new URLSearchParams(location.hash.slice(1)).get("token");
if (token) {
  history.replaceState(null, "", location.search || "?");
  form.elements.password.value = token;
  form.elements.remember.checked = true;
  form.requestSubmit();
}
