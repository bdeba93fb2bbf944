// Choose a period, show the site's report, and link its files.

import { ROOT_URL } from "./api.js";
import { getElement } from "./dom.js";
import "./menu.js";

const DEFAULT_DAYS = 7;
const form = getElement("period");
const preview = getElement("report").attachShadow({ mode: "open" });

function formatDay(daysAgo) {
  const now = new Date();
  return new Date(Date.UTC(now.getFullYear(), now.getMonth(), now.getDate() - daysAgo)).toISOString().slice(0, 10);
}

async function loadReport() {
  const query = new URLSearchParams(new FormData(form));
  const buildUrl = (suffix) => new URL(`api/report${suffix}?${query}`, ROOT_URL);
  const response = await fetch(buildUrl(".html")).catch((cause) => {
    throw new Error("No answer from the device. Try again.", { cause });
  });
  if (!response.ok) throw new Error((await response.json()).error);
  // The page's content security policy refuses a style element, but not a constructed sheet.
  const [, style, content] = (await response.text()).match(/<style>(.*?)<\/style>(<main>.*<\/main>)/s);
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(style);
  preview.adoptedStyleSheets = [sheet];
  preview.innerHTML = content;
  getElement("html").href = buildUrl(".html");
  getElement("csv").href = buildUrl(".csv");
  getElement("incidents-csv").href = buildUrl("-incidents.csv");
}

async function showReport() {
  const button = form.querySelector("button");
  button.disabled = getElement("downloads").hidden = true;
  getElement("error").textContent = "";
  preview.textContent = "Collecting the figures…";
  try {
    await loadReport();
    getElement("downloads").hidden = false;
  } catch (error) {
    preview.textContent = "";
    getElement("error").textContent = error.message;
  }
  button.disabled = false;
}

form.elements.from.value = formatDay(DEFAULT_DAYS - 1);
form.elements.to.value = formatDay(0);
form.elements.timezone.value = Intl.DateTimeFormat().resolvedOptions().timeZone;
form.addEventListener("submit", (event) => {
  event.preventDefault();
  showReport();
});
showReport();
