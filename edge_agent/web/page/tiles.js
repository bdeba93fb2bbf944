// The overview's cameras, areas and devices. Tiles show stills, since a browser opens only six connections to a host.

import { buildPill, describeSeverity } from "./alarms.js";
import { requestJson } from "./api.js";
import { drawChart } from "./chart.js";
import { getElement, html, updateChildren, updateKeyedChildren } from "./dom.js";
import { WHOLE_VIEW_COLOR, formatDensity, formatNumber } from "./format.js";

const MAX_IMAGE_REQUESTS = 3;
const MAX_IMAGES_PER_SECOND = 20;
const MIN_IMAGE_INTERVAL_MS = 500;
const IMAGE_TIMEOUT_MS = 4000;
const IMAGE_TTL_MS = 10000;
const CHART_INTERVAL_MS = 2000;
const UNKNOWN = { level: "unknown", text: "Unknown" };
const [grid, dialog, detailsImage] = ["tiles", "details", "details-image"].map(getElement);
/** For each <img>: its `url` (null without a camera image), `device`, `requestedAtMs` and `loadedAtMs`. */
const imageStates = new WeakMap([[detailsImage, { requestedAtMs: -Infinity }]]);
const busyDevices = new Set();
let selectedKey, chartAtMs;

/** Return an entry for each camera or area (`kind`) of the site. */
function listEntries(site, kind, isOffline) {
  const devices = kind === "area" ? { [site.device]: { areas: site.areas }, ...site.devices } : site.devices;
  return Object.entries(devices).flatMap(([device, status]) => {
    const peer = Object.hasOwn(site.peers, device) ? site.peers[device] : null;
    return Object.entries(status[`${kind}s`] ?? {}).map(([id, region]) => {
      const alarm = site.alarms.find((other) => other.active && other.device === device && other[kind] === id);
      const isKnown = !isOffline && !peer?.problem;
      // The first release also says "normal" of a zone that is not armed.
      const quiet = peer && !peer.has_incidents ? { level: "unknown", text: "No alert" } : { level: "normal", text: "Normal" };
      const badge = isOffline ? UNKNOWN : alarm ? describeSeverity(alarm.severity) : isKnown ? quiet : UNKNOWN;
      const label = [peer?.label, region.label].filter(Boolean).join(" · ");
      return { key: `${kind}/${device}/${id}`, kind, device, peer, id, region, label, badge, isKnown };
    });
  });
}

function buildImageUrl({ peer, device, id, region, isKnown }, options) {
  if (!isKnown || !region.frame_size) return null;
  return `${peer ? `api/peers/${device}/` : ""}snapshot.jpg?${new URLSearchParams({ camera: id, ...options })}`;
}

function updateImage(image, entry, options) {
  const state = Object.assign(imageStates.get(image), { url: buildImageUrl(entry, options), device: entry.device });
  // An old image must never pass for a live one.
  image.classList.toggle("expired", !state.url || !(performance.now() - state.loadedAtMs < IMAGE_TTL_MS));
}

/** Reload the visible image that has waited longest. One request a device, so a slow one blocks no other. */
async function reloadOldestImage() {
  if (document.hidden || busyDevices.size >= MAX_IMAGE_REQUESTS) return;
  const isDue = (image) => {
    const { url, device, requestedAtMs } = imageStates.get(image);
    if (!url || busyDevices.has(device) || performance.now() - requestedAtMs < MIN_IMAGE_INTERVAL_MS) return false;
    const { top, bottom } = image.getBoundingClientRect();
    return bottom > -200 && top < innerHeight + 200;
  };
  const getAge = (image) => performance.now() - imageStates.get(image).requestedAtMs;
  const [image] = dialog.open && isDue(detailsImage)
    ? [detailsImage]
    : [...grid.querySelectorAll("img")].filter(isDue).sort((a, b) => getAge(b) - getAge(a) || 0);
  if (!image) return;
  const state = Object.assign(imageStates.get(image), { requestedAtMs: performance.now() });
  const { url, device } = state;
  busyDevices.add(device);
  try {
    const response = await fetch(new URL(url, location.origin + location.pathname), { signal: AbortSignal.timeout(IMAGE_TIMEOUT_MS) });
    const blob = await response.blob();
    if (!response.ok || url !== state.url) return;
    const previousUrl = image.src;
    image.src = URL.createObjectURL(blob);
    URL.revokeObjectURL(previousUrl);
    state.loadedAtMs = performance.now();
  } catch {
    // The image expires.
  } finally {
    busyDevices.delete(device);
  }
}

function openDetails(key) {
  [selectedKey, chartAtMs] = [key, -Infinity];
  Object.assign(imageStates.get(detailsImage), { url: null, loadedAtMs: undefined });
  detailsImage.classList.add("expired");
  getElement("chart").replaceChildren();
  dialog.showModal();
  dispatchEvent(new Event("redraw"));
}

function createTile(key) {
  const image = html("img", { alt: "" });
  imageStates.set(image, { requestedAtMs: -Infinity });
  return html("li", {}, html("button", { onclick: () => openDetails(key) }, image, html("span", { class: "caption" })));
}

function updateTile(tile, entry) {
  const { region, label, badge, isKnown } = entry;
  const [image, caption] = tile.firstChild.children;
  tile.dataset.level = badge.level;
  updateImage(image, entry, { caption: 0, thumbnail: 1 });
  tile.firstChild.dataset.placeholder = !isKnown ? "No connection" : `No image${region.fault ? `: ${region.fault.kind}` : ""}`;
  const count = html("b", {}, formatNumber(isKnown ? region.count : null));
  updateChildren(caption, buildPill(badge), html("span", { class: "name" }, label), count);
}

function updateArea(item, { region, label, badge, isKnown }) {
  const count = isKnown ? region.count : null;
  const lowerBound = isKnown && region.min_count >= 1 ? `; at least ${Math.floor(region.min_count)}` : "";
  const density = region.density == null ? "" : ` · ${formatDensity(region.density)} per m²`;
  item.dataset.level = badge.level;
  updateChildren(
    item.firstChild,
    html("b", {}, formatNumber(count)),
    html("span", { class: "name" }, label, html("small", {}, count == null ? `Unknown${lowerBound}` : `People in this area${density}`)),
    buildPill(badge),
  );
}

async function refreshChart(id) {
  chartAtMs = performance.now();
  const data = await requestJson(`api/history?${new URLSearchParams({ area: id, span_s: 900 })}`);
  const series = data.series
    .filter(({ measure }) => measure === "count")
    .map(({ points, steps_s: stepsS }) => ({ points: points.map((point, index) => [...point, stepsS[index]]), color: WHOLE_VIEW_COLOR }));
  drawChart(getElement("chart"), { series, startS: data.start_s, endS: data.end_s, stepS: data.step_s });
}

function showDetails(entry) {
  const { kind, peer, id, region, label, isKnown } = entry;
  const hasChart = kind === "area" && !peer;
  const link = peer
    ? [`${peer.url}/#${encodeURIComponent(id)}`, `Open ${peer.label}`]
    : hasChart ? [`api/history.csv?area=${id}`, "Export a day as CSV"] : [`live#${id}`, "Live view and zones"];
  getElement("details-title").textContent = label;
  getElement("details-link").href = link[0];
  getElement("details-link").target = hasChart ? "" : "_blank";
  updateChildren(getElement("details-link"), link[1]);
  detailsImage.hidden = kind === "area";
  updateImage(detailsImage, entry, {});
  getElement("chart").toggleAttribute("hidden", !hasChart);
  if (hasChart && performance.now() - chartAtMs > CHART_INTERVAL_MS) refreshChart(id).catch(console.warn);
  const rows = kind === "area"
    ? Object.entries(region.parts ?? {})
    : [["Whole view", region.count], ...Object.values(region.zones).map((zone) => [zone.label, zone.count])];
  updateChildren(
    getElement("details-rows"),
    rows.map(([name, count]) => html("li", {}, html("span", {}, name), html("b", {}, formatNumber(isKnown ? count : null)))),
  );
}

function buildDeviceRow(site, [name, status], isOffline) {
  const peer = Object.hasOwn(site.peers, name) ? site.peers[name] : null;
  const cameraCount = Object.keys(status.cameras).length;
  const facts = [
    status.backend && `${cameraCount} ${cameraCount === 1 ? "camera" : "cameras"}`,
    status.release ? `release ${status.release}` : status.backend && "first release",
    status.model && `model ${status.model}`,
    status.backend && `${status.backend} ${status.precision}`,
    peer?.problem ?? status.notice,
  ];
  const badge = isOffline ? UNKNOWN : peer?.problem ? { level: "fault", text: "Silent" } : { level: "normal", text: "Connected" };
  return html("li", {}, buildPill(badge), html("b", {}, peer?.label ?? name), html("small", {}, facts.filter(Boolean).join(" · ")));
}

/** Choose the number of columns that gives the largest 16:10 tiles on a wall. */
function fitGrid() {
  const [count, { clientWidth: width, clientHeight: height }] = [grid.children.length || 1, grid];
  const getTileWidth = (columns) => Math.min(width / columns, (1.6 * height) / Math.ceil(count / columns));
  const columnCounts = Array.from({ length: count }, (_, index) => index + 1);
  grid.style.setProperty("--columns", columnCounts.reduce((best, n) => (getTileWidth(n) > getTileWidth(best) ? n : best)));
}

/** Show the cameras, areas and devices of a response of /api/site. */
export function showTiles(site, isOffline) {
  const [cameras, areas] = ["camera", "area"].map((kind) => listEntries(site, kind, isOffline));
  const createArea = (key) => html("li", {}, html("button", { onclick: () => openDetails(key) }));
  updateKeyedChildren(getElement("areas"), areas, createArea, updateArea);
  updateKeyedChildren(grid, cameras, createTile, updateTile);
  updateChildren(getElement("devices"), Object.entries(site.devices).map((entry) => buildDeviceRow(site, entry, isOffline)));
  fitGrid();
  const selected = [...cameras, ...areas].find(({ key }) => key === selectedKey);
  if (dialog.open && selected) showDetails(selected);
  else dialog.close();
}

setInterval(reloadOldestImage, 1000 / MAX_IMAGES_PER_SECOND);
