// Banners for every camera's faults, forecasts, and alerts from "warning" up.

import { getElement, html, updateChildren } from "./dom.js";
import { LEVELS, formatDensity, formatNumber, isMotionAlert, prefixCameraLabel } from "./format.js";

const CONFIRMABLE_FAULTS = ["calibration", "degraded", "rotated"];
const container = getElement("banners");
const buildBanner = (level, ...content) => html("p", { "data-level": level }, content);

/** An alert's own `message` holds the value at its start; this holds the current one. */
function describeAlert({ type, name, zone, measure, threshold, message }, camera) {
  if (isMotionAlert({ measure })) return message;
  const region = camera.zones[zone] ?? camera;
  const isCount = measure === "count";
  const value = isCount ? region.count : (region.peak_density ?? region.density);
  const number = isCount ? formatNumber(value) : formatDensity(value);
  const unit = !isCount ? "per m²" : number === "1" ? "person" : "people";
  const change = type === "alert" ? `reached ${name}` : `is rising towards ${name} (${threshold})`;
  return `${region.label} ${change}: now ${value == null ? "unknown" : `${number} ${unit}`}`;
}

const isSuperseded = (alert, alerts) =>
  alerts.some(
    ({ zone, type, name, measure }) =>
      zone === alert.zone &&
      type === alert.type &&
      (measure === alert.measure || !(isMotionAlert({ measure }) || isMotionAlert(alert))) &&
      LEVELS.indexOf(name) > LEVELS.indexOf(alert.name),
  );

function buildFaultBanner(id, { label, fault }, onAcceptView) {
  if (!fault || fault.kind === "starting") return null;
  const button = html("button", { class: "admin-only", value: id, onclick: () => onAcceptView(id) }, "Confirm this view");
  return buildBanner("fault", `${label}: ${fault.message}`, CONFIRMABLE_FAULTS.includes(fault.kind) && button);
}

/** Alerts come first, highest level first: the editor leaves room for only a few banners. */
function buildAlertBanners(cameras) {
  return Object.values(cameras)
    .flatMap((camera) =>
      camera.alerts
        .filter((alert) => alert.name !== "busy" && !isSuperseded(alert, camera.alerts))
        .map((alert) => ({
          level: alert.type === "alert" ? alert.name : "busy",
          text: prefixCameraLabel({ ...alert, message: describeAlert(alert, camera) }, cameras),
        })),
    )
    .sort((a, b) => LEVELS.indexOf(b.level) - LEVELS.indexOf(a.level))
    .map(({ level, text }) => buildBanner(level, text));
}

export function showBanners(device, onAcceptView) {
  const banners = !device
    ? [buildBanner("critical", "No answer from the device. Nothing here is live.")]
    : [
        ...buildAlertBanners(device.cameras),
        ...Object.values(device.areas).map(
          ({ label, level }) => ["warning", "critical"].includes(level) && buildBanner(level, `${label} reached ${level}`),
        ),
        ...Object.entries(device.cameras).map(([id, camera]) => buildFaultBanner(id, camera, onAcceptView)),
        ...["notifications", "incidents", "users", "peers"].map((part) => device.health[part] && buildBanner("warning", device.health[part])),
        ...[device.health.settings, device.notice].map((text) => text && buildBanner("unknown", text)),
      ].filter(Boolean);
  // Only changed banners are replaced, so a changing value never swallows a click on another one.
  if (banners.length !== container.children.length) return updateChildren(container, banners);
  banners.forEach((banner, index) => {
    if (!banner.isEqualNode(container.children[index])) container.children[index].replaceWith(banner);
  });
}
