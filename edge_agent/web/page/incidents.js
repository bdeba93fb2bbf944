// The list of incidents, and the selected one with its acknowledgement, curve and replay.

import { requestJson, startPolling } from "./api.js";
import { drawChart } from "./chart.js";
import { bindForm, getElement, html, updateChildren } from "./dom.js";
import { WHOLE_VIEW_COLOR, formatTime } from "./format.js";
import "./menu.js";

const MEASURE_NAMES = { count: "People", density: "People per m²" };
const REPLAY_INTERVAL_MS = 250;
const [filter, position, video] = ["filter", "position", "video"].map(getElement);
let [cameras, areas] = [{}, {}];
let incident, before, nextBefore, replayTimer;

const formatDate = (text) => formatTime(new Date(text), { day: true });
const getSelectedId = () => location.hash.slice(1);
const describeLocation = ({ area, camera, peer }) => (area ? (areas[area]?.label ?? area) : (cameras[camera]?.label ?? camera ?? peer));
const describeState = ({ end, acknowledgement }) =>
  `${end ? "ended" : "active"}, ${acknowledgement ? `acknowledged by ${acknowledgement.by}` : "not acknowledged"}`;

/** Return the filter as query parameters. Dates are whole days in the browser's time zone. */
function buildQuery() {
  const { from, to, camera, unacknowledged } = filter.elements;
  const toUnixTime = (dateTime) => Math.max(Math.ceil(new Date(dateTime) / 1000), 0);
  return new URLSearchParams({
    ...(from.value && { start_s: toUnixTime(`${from.value}T00:00`) }),
    ...(to.value && { end_s: toUnixTime(`${to.value}T23:59:59.999`) }),
    camera: camera.value,
    unacknowledged: Number(unacknowledged.checked),
  });
}

function buildRow(entry) {
  const level = entry.type === "fault" ? "fault" : entry.name;
  const details = `${describeLocation(entry)}, ${formatDate(entry.start)}: `;
  const state = html("span", { "data-level": !entry.acknowledgement && "warning" }, describeState(entry));
  return html("li", {}, html(
    "button",
    { value: entry.id, "aria-pressed": String(entry.id === getSelectedId()), onclick: () => (location.hash = entry.id) },
    html("span", { class: "pill", "data-level": level }, level),
    html("span", { class: "text" }, entry.message, html("small", {}, details, state)),
  ));
}

async function refreshList() {
  const buildPath = () => `../api/incidents?${buildQuery()}&evidence=0${before ? `&before=${before}` : ""}`;
  const path = buildPath();
  getElement("csv").href = `../api/incidents.csv?${buildQuery()}`;
  const response = await requestJson(path);
  if (path !== buildPath()) return;
  nextBefore = response.next_before;
  getElement("older").hidden = !nextBefore;
  getElement("newest").hidden = !before;
  const rows = response.incidents.map(buildRow);
  updateChildren(getElement("incidents"), rows.length ? rows : html("li", { class: "hint" }, "No incidents."));
}

function showEvidence() {
  if (!incident) return;
  const { curve, heat_maps: heatMaps } = incident;
  const heatMap = heatMaps[position.value];
  getElement("replay").hidden = !heatMap;
  if (heatMap) {
    if (getElement("heat").getAttribute("src") !== `..${heatMap.url}`) getElement("heat").src = `..${heatMap.url}`;
    getElement("heat-time").textContent = formatTime(new Date(heatMap.time_s * 1000));
  }
  const [startS, endS] = [Math.floor(incident.start_s) - 120, (curve.at(-1)?.[0] ?? incident.start_s) + 1];
  const points = curve.filter(([, value]) => value != null).map(([timeS, value]) => [timeS, value, value, 1]);
  const series = [{ points, color: WHOLE_VIEW_COLOR }];
  if (incident.measure === incident.curve_measure) {
    series.push({ points: points.map(([timeS]) => [timeS, incident.threshold, 0, 1]), color: "#ff9350" });
  }
  drawChart(getElement("chart"), { series, startS, endS, stepS: 1, markerS: heatMap?.time_s });
}

function showIncident(isNew) {
  const { acknowledgement: ack, heat_maps: heatMaps, curve_measure: measure } = incident;
  const facts = {
    Where: describeLocation(incident),
    Start: formatDate(incident.start),
    End: !incident.end ? "Still active" : [formatDate(incident.end), incident.end_message].filter(Boolean).join(": "),
    Peak: incident.peak != null && `${incident.peak} at ${formatDate(incident.peak_time)}`,
    Acknowledged: ack ? `${formatDate(ack.time)} by ${ack.by}${ack.via ? ` via ${ack.via}` : ""}` : "Not yet",
    Note: ack?.note,
  };
  const terms = Object.entries(facts).map(([name, text]) => text && [html("dt", {}, name), html("dd", {}, text)]);
  updateChildren(getElement("facts"), terms);
  getElement("summary").textContent = incident.message;
  getElement("measure").textContent = `${MEASURE_NAMES[measure] ?? measure}${incident.measure === measure ? ", and the threshold" : ""}`;
  getElement("export").href = `../api/incidents/${incident.id}/export.zip`;
  getElement("acknowledge").hidden = Boolean(ack);
  getElement("load-video").hidden = !incident.video || !video.hidden;
  getElement("incident").hidden = false;
  position.max = Math.max(heatMaps.length - 1, 0);
  if (isNew) {
    const peakS = new Date(incident.peak_time ?? incident.start) / 1000;
    position.value = heatMaps.findLastIndex(({ time_s: timeS }) => timeS <= peakS + 0.01);
    getElement("incident").scrollIntoView({ block: "nearest" });
  }
  showEvidence();
}

async function refreshIncident() {
  const id = getSelectedId();
  if (!id) return;
  const response = await requestJson(`../api/incidents/${encodeURIComponent(id)}`);
  if (id !== getSelectedId()) return;
  const isNew = !incident;
  incident = response;
  showIncident(isNew);
}

const showError = (error) => (getElement("problem").textContent = error?.message ?? "");
const refreshPage = () => Promise.all([refreshList(), refreshIncident()]).then(() => showError(null), showError);

function stopReplay() {
  replayTimer = clearInterval(replayTimer);
  getElement("play").textContent = "Replay";
}

function turnPage(cursor) {
  before = cursor;
  refreshPage();
}

getElement("play").addEventListener("click", () => {
  if (replayTimer) return stopReplay();
  position.value = 0;
  getElement("play").textContent = "Stop";
  replayTimer = setInterval(() => {
    if (position.value === position.max) stopReplay();
    position.stepUp();
    showEvidence();
  }, REPLAY_INTERVAL_MS);
  showEvidence();
});
getElement("load-video").addEventListener("click", async () => {
  const { id, video: { url } } = incident;
  // A blob can be sought, which the device's response cannot.
  const response = await fetch(new URL(`..${url}`, location.origin + location.pathname));
  if (!response.ok) return showError({ message: (await response.json()).error });
  const blob = await response.blob();
  if (id !== incident?.id) return;
  Object.assign(video, { src: URL.createObjectURL(blob), hidden: false });
  getElement("load-video").hidden = true;
});
addEventListener("hashchange", () => {
  stopReplay();
  URL.revokeObjectURL(video.src);
  incident = null;
  video.hidden = getElement("incident").hidden = true;
  getElement("acknowledge").reset();
  refreshPage();
});
bindForm(getElement("acknowledge"), async ({ note }) => {
  await requestJson(`../api/incidents/${incident.id}/acknowledge`, "POST", { note });
  await refreshPage();
});
filter.addEventListener("change", () => turnPage(null));
getElement("newest").addEventListener("click", () => turnPage(null));
getElement("older").addEventListener("click", () => turnPage(nextBefore));
position.addEventListener("input", showEvidence);
new ResizeObserver(showEvidence).observe(getElement("chart"));

startPolling(refreshPage, 2000);
({ cameras, areas } = await requestJson("../api/status"));
filter.elements.camera.append(...Object.entries({ ...areas, ...cameras }).map(([id, { label }]) => html("option", { value: id }, label)));
