// The readings beside the image. Without a status, every value is shown as unknown.

import { getElement, html, updateChildren } from "./dom.js";
import {
  LEVELS,
  WHOLE_VIEW_COLOR,
  formatDensity,
  formatMotion,
  formatNumber,
  formatTime,
  getSeriesColor,
  isMotionAlert,
  prefixCameraLabel,
  toSentence,
} from "./format.js";

const PART_NAMES = {
  clock: "Clock",
  storage: "History",
  mqtt: "MQTT",
  restream: "Restream",
  learning: "Learning",
  overload: "Load",
  settings: "Settings",
  notifications: "Notifications",
  incidents: "Incidents",
  users: "Users",
  peers: "Peers",
};
const NOT_ARMED = { level: "unarmed", text: "Not armed" };
const PARTLY_ARMED = { level: "unarmed", text: "Partly armed" };

const viewMotion = html("p", { id: "view-motion" });
getElement("remedy").before(viewMotion);
const reviewButton = html(
  "button",
  { id: "review-calibration", class: "admin-only", hidden: true, onclick: () => dispatchEvent(new Event("reviewcalibration")) },
  "Review the automatic calibration",
);
getElement("remedy").after(reviewButton);

const toBadge = (level) => ({ level, text: level });
const buildPill = ({ level, text }) => html("span", { class: "pill", "data-level": level }, text);
const buildTerm = (name, value, level) =>
  html("div", {}, html("dt", {}, name), html("dd", { "data-level": level }, value));

const getRegionBadge = ({ level, not_armed: remedy }) => (!level && remedy ? NOT_ARMED : toBadge(level ?? "unknown"));

/** Summarize a camera. It is "normal" only if every zone is, or, without zones, the whole view. */
function getCameraBadge(camera) {
  const zones = Object.values(camera.zones);
  const regions = [camera, ...zones];
  const alertLevel = LEVELS.findLast((level) => regions.some((region) => region.level === level));
  if (alertLevel) return toBadge(alertLevel);
  if (camera.count == null || regions.some((region) => !region.level && !region.not_armed)) return toBadge("unknown");
  if (regions.every((region) => region.not_armed)) return NOT_ARMED;
  if (zones.some((zone) => zone.not_armed)) return PARTLY_ARMED;
  return camera.not_armed ? { level: "normal", text: "zones normal" } : toBadge("normal");
}

export function showCameras(cameras, selectedId, isOnline, onSelect) {
  const tabs = Object.entries(cameras).map(([id, camera]) => {
    const { level } = getCameraBadge(camera);
    const dotLevel = !isOnline ? "unknown" : camera.fault && !LEVELS.includes(level) ? "fault" : level;
    return html(
      "button",
      { value: id, "aria-pressed": String(id === selectedId), onclick: () => onSelect(id) },
      html("i", { class: "dot", "data-level": dotLevel }),
      camera.label,
    );
  });
  updateChildren(getElement("cameras"), tabs);
}

/** The motion figures of the zone `id` (null: the whole view), and its active motion alerts. */
function buildMotionNotes(camera, id) {
  const alerts = camera.alerts.filter((alert) => alert.zone === id && isMotionAlert(alert));
  const text = formatMotion(id === null ? camera : camera.zones[id]);
  return [
    text && html("small", {}, text),
    alerts.map(({ name, message }) => html("small", { class: "motion-alert", "data-level": name }, message)),
  ];
}

function buildZoneRow(camera, [id, zone], index) {
  const peakText = zone.peak_density == null ? "" : `, densest spot ${formatDensity(zone.peak_density)}`;
  return html(
    "li",
    {},
    html("i", { class: "dot", tone: getSeriesColor(index) }),
    html("span", {}, zone.label),
    buildPill(getRegionBadge(zone)),
    html("b", {}, formatNumber(zone.count)),
    zone.density != null && html("small", {}, `${formatDensity(zone.density)} per m²${peakText}`),
    buildMotionNotes(camera, id),
    zone.not_armed && html("small", {}, toSentence(zone.not_armed)),
  );
}

function buildLineRow(line) {
  return html(
    "li",
    {},
    html("i", { class: "dot", tone: WHOLE_VIEW_COLOR }),
    html("span", {}, line.label),
    ["in", "out"].map((direction) => html("span", {}, html("b", {}, formatNumber(line[direction])), ` ${direction}`)),
    line.flow != null && html("small", {}, formatMotion(line)),
    line.not_counted && html("small", {}, toSentence(line.not_counted)),
  );
}

export function showReadings(camera) {
  const { level, text } = camera ? getCameraBadge(camera) : toBadge("unknown");
  getElement("count").textContent = formatNumber(camera?.count);
  Object.assign(getElement("level"), { textContent: text }).dataset.level = level;
  const remedy = camera?.not_armed ? `The whole view is not armed. ${toSentence(camera.not_armed)}` : "";
  Object.assign(getElement("remedy"), { textContent: remedy, hidden: !remedy });
  reviewButton.hidden = !(camera?.calibration_warning || (camera?.has_floor_estimate && camera.density == null));
  document.title = `${formatNumber(camera?.count)} · ${camera?.label ?? "edge-agent"}`;
  updateChildren(
    getElement("densities"),
    camera?.density != null && [
      buildTerm("mean per m²", formatDensity(camera.density)),
      buildTerm("densest spot", formatDensity(camera.peak_density)),
    ],
  );
  updateChildren(viewMotion, camera && buildMotionNotes(camera, null));
  if (!camera) return updateChildren(getElement("zones"));
  const zoneRows = Object.entries(camera.zones).map((entry, index) => buildZoneRow(camera, entry, index));
  const rows = [...zoneRows, ...Object.values(camera.lines).map(buildLineRow)];
  const placeholder = html("li", { class: "hint" }, "None yet. Choose “Edit zones” to draw one.");
  updateChildren(getElement("zones"), rows.length ? rows : placeholder);
}

export function showHealth(device, camera) {
  const link = getElement("link");
  link.textContent = !device ? "Offline" : (camera.fault?.kind ?? "Live");
  link.dataset.level = !device ? "critical" : camera.fault ? "fault" : "normal";
  document.body.classList.toggle("offline", !device);
  if (!device) return updateChildren(getElement("health"));
  const buildCheck = (name, errorMessage) => buildTerm(name, errorMessage ?? "OK", errorMessage ? "busy" : "normal");
  updateChildren(
    getElement("health"),
    buildCheck("Camera", camera.fault?.message),
    buildTerm("Source", [camera.source, camera.frame_size?.join("×")].filter(Boolean).join(", ")),
    buildTerm("Frame rate", `${formatNumber(camera.fps, 1)} per second`),
    buildTerm("Frame age", `${formatNumber(camera.frame_age_ms)} ms`),
    buildTerm("Engine", `${device.backend}, ${device.precision.toUpperCase()}`),
    Object.entries(device.health).map(([part, errorMessage]) => buildCheck(PART_NAMES[part] ?? part, errorMessage)),
  );
}

export function showEvents(events, cameras) {
  const endedIds = new Set(events.filter((event) => event.state === "end").map((event) => event.id));
  const rows = events.map((event) => {
    const date = new Date(event.time);
    const day = date.toDateString() !== new Date().toDateString();
    return html(
      "li",
      { class: endedIds.has(event.id) && "ended" },
      html("i", { class: "dot", "data-level": event.type === "fault" ? "fault" : event.name }),
      html("span", {}, prefixCameraLabel(event, cameras)),
      html("time", { datetime: event.time }, formatTime(date, { day, seconds: !day })),
    );
  });
  updateChildren(getElement("events"), rows.length ? rows : html("li", { class: "hint" }, "Nothing to report."));
}
