// The live image and the shapes over it.

import { getElement, bindRadioGroup, svg } from "./dom.js";
import { LEVELS, WHOLE_VIEW_COLOR, getSeriesColor, formatNumber } from "./format.js";

const image = getElement("stream");
const layer = getElement("shapes");
const getView = bindRadioGroup(getElement("views"), () => playStream(currentCamera));
let currentCamera = null;

/** Show a camera's stream. The device draws nothing for a hidden tab. */
export function playStream(camera) {
  currentCamera = camera;
  // The time makes each address new; a browser would not reconnect to the same one.
  const query = new URLSearchParams({ camera, view: getView(), caption: 0, t: Date.now() });
  image.src = !camera || document.hidden ? "page/icon.svg" : `stream.mjpg?${query}`;
}
document.addEventListener("visibilitychange", () => playStream(currentCamera));
image.addEventListener("error", () => {
  const failed = image.src;
  setTimeout(() => image.src === failed && playStream(currentCamera), 2000);
});

const toPixels = (points) => points.map(([x, y]) => [x * layer.clientWidth, y * layer.clientHeight]);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function drawLabel(text, [x, y]) {
  const isNarrow = layer.clientWidth < 520;
  const [width, height] = [text.length * (isNarrow ? 6.2 : 7.2) + 14, isNarrow ? 18 : 24];
  x = clamp(x, width / 2 + 2, layer.clientWidth - width / 2 - 2);
  y = clamp(y, height / 2 + 2, layer.clientHeight - height / 2 - 2);
  return [
    svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: height / 2 }),
    svg("text", { x, y }, text),
  ];
}

function drawPolygon(points, text) {
  const corners = toPixels(points);
  const centroid = [0, 1].map((axis) => corners.reduce((sum, c) => sum + c[axis], 0) / corners.length);
  return [svg("polygon", { points: corners.join(" ") }), text && drawLabel(text, centroid)];
}

/** A line, with an arrow that points the way that counts as "in". */
function drawLine(points, text) {
  if (points.length < 2) return [];
  const [[x0, y0], [x1, y1]] = toPixels(points);
  const degrees = (Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI;
  const transform = `translate(${(x0 + x1) / 2} ${(y0 + y1) / 2}) rotate(${degrees})`;
  return [
    svg("path", { d: `M${x0} ${y0}L${x1} ${y1}` }),
    svg("path", { d: "M0 0V20M-6 14L0 20L6 14", transform }),
    text && drawLabel(text, y0 > y1 ? [x0, y0 + 14] : [x1, y1 + 14]),
  ];
}

/** The direction that people should follow. With only its tail, a dot. */
function drawDirection(arrow) {
  if (!arrow?.length) return [];
  const [[x0, y0], [x1, y1] = [x0, y0]] = toPixels(arrow);
  const transform = `translate(${x1} ${y1}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})`;
  return svg(
    "g",
    { class: "direction" },
    svg("circle", { cx: x0, cy: y0, r: 4, fill: "var(--tone)" }),
    svg("path", { d: `M${x0} ${y0}L${x1} ${y1}` }),
    arrow.length > 1 && svg("path", { d: "M-10 -6L0 0L-10 6", transform }),
  );
}

function drawZone(settings, index, liveStatus) {
  const alerting = LEVELS.includes(liveStatus?.level);
  const attributes = alerting ? { class: "alerting", "data-level": liveStatus.level } : { tone: getSeriesColor(index) };
  const text = liveStatus && `${liveStatus.label} · ${formatNumber(liveStatus.count)}`;
  return svg("g", attributes, drawDirection(settings.alerts.direction), drawPolygon(settings.points, text));
}

function drawDensestSpots(status) {
  const regions = [status, ...Object.values(status?.zones ?? {})];
  const densityAlerts = status?.alerts.filter((a) => a.type === "alert" && a.measure === "density") ?? [];
  return regions
    .filter((region) => densityAlerts.some((a) => region === (status.zones[a.zone] ?? status)) && region.peak_at)
    .map((region) => {
      const [[cx, cy]] = toPixels([region.peak_at]);
      return svg("circle", { class: "spot", "data-level": region.level, cx, cy, r: 34 });
    });
}

function drawDraft({ table, points = [], arrow, grid = [] }) {
  const handles = toPixels(points).map(([x, y], index) => [
    svg("circle", { class: "handle", cx: x, cy: y, r: 10 }),
    svg("text", { x, y }, index + 1),
  ]);
  const outline = table === "lines" ? drawLine(points) : points.length > 1 && drawPolygon(points);
  const gridPath = grid.map((ends) => `M${toPixels(ends).join("L")}`).join("");
  return svg("g", { tone: "#fff" }, gridPath && svg("path", { class: "grid", d: gridPath }), outline, drawDirection(arrow), handles);
}

/** Draw the scene's shapes with their current counts. `draft` replaces the one being edited. */
export function drawShapes({ scene, status, editing, draft }) {
  if (status?.frame_size) {
    getElement("stage").style.setProperty("--aspect", status.frame_size[0] / status.frame_size[1]);
  }
  layer.classList.toggle("drawing", Boolean(draft?.points || draft?.isDrawingArrow));
  if (!scene) return layer.replaceChildren();
  const mapShapes = (table, draw) =>
    Object.entries(scene[table]).flatMap(([id, settings], index) =>
      draft?.table === table && draft.id === id ? [] : draw(settings, index, status?.[table]?.[id]),
    );
  const shapes = [
    mapShapes("masks", (mask) => svg("g", { class: "masks" }, drawPolygon(mask.points, mask.label || mask.kind))),
    mapShapes("zones", drawZone),
    mapShapes("lines", (settings, _, liveStatus) =>
      svg("g", { tone: WHOLE_VIEW_COLOR }, drawLine(settings.points, liveStatus?.label)),
    ),
    editing && !draft && scene.calibration &&
      svg("g", { class: "calibration", tone: "#fff" }, drawPolygon(scene.calibration.points)),
    drawDensestSpots(status),
    draft?.table !== "alerts" && svg("g", { tone: WHOLE_VIEW_COLOR }, drawDirection(scene.alerts.direction)),
    draft && drawDraft(draft),
  ];
  layer.replaceChildren(svg("g", { "pointer-events": "none" }, shapes));
}
