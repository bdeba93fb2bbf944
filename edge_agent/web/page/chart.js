// A line chart of [time, value, maximum, step] points, which leaves gaps open and hatches them.

import { svg } from "./dom.js";
import { formatTime } from "./format.js";

const MARGIN = { left: 38, right: 8, top: 10, bottom: 24 };
const DAY_S = 86400;
const TICKS_S = [15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 14400, 28800, ...[1, 3, 10, 30, 90].map((n) => n * DAY_S)];

/** Split points into runs that have no missing step. */
function splitIntoRuns(points) {
  const runs = [];
  for (const point of points) {
    const run = runs.at(-1);
    if (run && point[0] - run.at(-1)[0] <= run.at(-1)[3]) run.push(point);
    else runs.push([point]);
  }
  return runs;
}

function computeValueTicks(highest) {
  const rough = Math.max(highest, 0.04) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  const count = Math.max(Math.ceil(highest / step), 1);
  return Array.from({ length: count + 1 }, (_, index) => Number((index * step).toPrecision(6)));
}

function computeTimeTicks(startS, endS, width) {
  const stepS = TICKS_S.find((size) => (size / (endS - startS)) * width > 80) ?? TICKS_S.at(-1);
  const zoneS = new Date(endS * 1000).getTimezoneOffset() * 60;
  const ticks = [];
  for (let t = Math.ceil((startS - zoneS) / stepS) * stepS + zoneS; t < endS; t += stepS) {
    const date = new Date(t * 1000);
    const text = stepS < DAY_S
      ? formatTime(date, { seconds: stepS < 60 })
      : new Date((t + DAY_S / 2) * 1000).toLocaleDateString([], { month: "short", day: "numeric" });
    ticks.push([t, text]);
  }
  return ticks;
}

/** Return the [from, to] intervals of the period that no point covers. */
function findGaps(series, startS, endS, stepS) {
  const gaps = [];
  let coveredUntilS = startS;
  for (const [t, , , pointStepS] of series.flatMap(({ points }) => points).sort((a, b) => a[0] - b[0])) {
    if (t > coveredUntilS) gaps.push([Math.max(coveredUntilS - stepS, startS), t]);
    coveredUntilS = Math.max(coveredUntilS, t + pointStepS);
  }
  // The newest step may have no sample yet.
  if (coveredUntilS < endS - stepS - 1) gaps.push([Math.max(coveredUntilS - stepS, startS), endS]);
  return gaps;
}

/** Draw into an <svg>. Returns the time under `cursorX`, in pixels, or null. `markerS` marks a time. */
export function drawChart(element, { series, startS, endS, stepS, cursorX, markerS }) {
  const [right, bottom] = [element.clientWidth - MARGIN.right, element.clientHeight - MARGIN.bottom];
  const [width, height] = [right - MARGIN.left, bottom - MARGIN.top];
  if (width <= 0 || height <= 0) return null;
  const maxima = series.map(({ points, range }) => Math.max(0, ...points.map((p) => p[range ? 2 : 1])));
  const ticks = computeValueTicks(Math.max(0, ...maxima) || 1);
  // A coarse point can start before the period.
  const x = (t) => MARGIN.left + ((Math.max(t, startS) - startS) / (endS - startS)) * width;
  const y = (value) => bottom - (value / ticks.at(-1)) * height;
  // A point that is coarser than the others is drawn across its whole step.
  const listTimes = (point) => (point[3] > stepS ? [point[0], Math.min(point[0] + point[3] - stepS, endS)] : [point[0]]);
  const formatCoordinates = (points, column) =>
    points.flatMap((point) => listTimes(point).map((t) => `${x(t).toFixed(1)} ${y(point[column]).toFixed(1)}`));
  const pointerS = Math.round((((cursorX - MARGIN.left) / width) * (endS - startS)) / stepS) * stepS + startS;
  const cursorS = cursorX != null && pointerS >= startS && pointerS < endS ? pointerS : null;

  const hatch = { id: "hatch", width: 7, height: 7, patternUnits: "userSpaceOnUse" };
  const parts = [
    svg("pattern", { ...hatch, patternTransform: "rotate(45)" }, svg("path", { class: "grid", d: "M1 0V7" })),
    findGaps(series, startS, endS, stepS).map(([from, to]) => [
      svg("rect", { class: "gap", x: x(from), y: MARGIN.top, width: x(to) - x(from), height }),
      x(to) - x(from) > 70 &&
        svg("text", { x: x((from + to) / 2), y: MARGIN.top + 20, "text-anchor": "middle" }, "no data"),
    ]),
    ticks.map((value) => [
      svg("path", { class: "grid", d: `M${MARGIN.left} ${y(value)}H${right}` }),
      svg("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, String(value)),
    ]),
    computeTimeTicks(startS, endS, width).map(([t, text]) =>
      x(t) < right - 22 && svg("text", { x: x(t), y: bottom + 18, "text-anchor": "middle" }, text),
    ),
    series.map(({ points, color, range }) =>
      splitIntoRuns(points).map((run) => [
        range && svg("path", {
          class: "range",
          tone: color,
          d: `M${[...formatCoordinates(run, 2), ...formatCoordinates(run, 1).reverse()].join("L")}Z`,
        }),
        // The last "h0" makes a lone point a dot.
        svg("path", { class: "series", tone: color, d: `M${formatCoordinates(run, 1).join("L")}h0` }),
      ]),
    ),
    [cursorS, markerS].map((t) => t != null && svg("path", { class: "cursor", d: `M${x(t)} ${MARGIN.top}V${bottom}` })),
  ];
  element.replaceChildren(svg("g", {}, parts));
  return cursorS;
}
