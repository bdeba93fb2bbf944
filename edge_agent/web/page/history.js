// The history card: what to chart, its legend, and the export link.

import { requestJson } from "./api.js";
import { drawChart } from "./chart.js";
import { getElement, bindRadioGroup, updateChildren, html } from "./dom.js";
import { WHOLE_VIEW_COLOR, getSeriesColor, formatDensity, formatNumber, formatTime } from "./format.js";

const LONG_SPAN_REFRESH_MS = 60000;
const chart = getElement("chart");
const getSpanS = bindRadioGroup(getElement("spans"), () => refreshHistory(camera, status));
let camera, status, data, cursorX;
let loaded = { query: "", at: 0 };

function describeSeries({ place: regionId, measure, points: values, steps_s: stepsS }, index) {
  const points = values.map((point, pointIndex) => [...point, stepsS[pointIndex]]);
  if (measure === "in" || measure === "out") {
    return { points, label: `${status?.lines[regionId]?.label ?? regionId} ${measure}`, color: getSeriesColor(index) };
  }
  if (!regionId) return { points, label: "Whole view", color: WHOLE_VIEW_COLOR, range: true };
  const zoneIndex = Object.keys(status?.zones ?? {}).indexOf(regionId);
  const color = zoneIndex < 0 ? "#66778a" : getSeriesColor(zoneIndex);
  return { points, label: status?.zones[regionId]?.label ?? regionId, color };
}

function drawHistory() {
  if (!data) return;
  const measures = getElement("measure").value.split(",");
  const series = data.series.filter(({ measure }) => measures.includes(measure)).map(describeSeries);
  const { start_s: startS, end_s: endS, step_s: stepS } = data;
  const cursorS = drawChart(chart, { series, startS, endS, stepS, cursorX });
  const format = { count: formatNumber, in: formatNumber, pressure: (value) => formatNumber(value, 3) }[measures[0]] ?? formatDensity;
  const keys = series.map(({ label, color, points, range }) => {
    const [, value, peak] = points.find(([t, , , pointStepS]) => t <= cursorS && cursorS < t + pointStepS) ?? [];
    const reading = cursorS == null ? "" : `: ${format(value)}${range && peak ? `, at most ${format(peak)}` : ""}`;
    return html("li", {}, html("i", { class: "dot", tone: color }), label + reading);
  });
  const cursorTime = cursorS != null && formatTime(new Date(cursorS * 1000), { day: true, seconds: stepS < 60 });
  updateChildren(getElement("keys"), keys, cursorTime && html("li", {}, cursorTime));
}

export async function refreshHistory(id, cameraStatus) {
  [camera, status] = [id, cameraStatus];
  const query = String(new URLSearchParams({ camera, span_s: getSpanS() }));
  getElement("csv").href = `api/history.csv?${query}${getSpanS() <= 900 ? "&step_s=2" : ""}`;
  const isFresh = getSpanS() > 900 && performance.now() - loaded.at < LONG_SPAN_REFRESH_MS;
  if (query === loaded.query && isFresh) return;
  loaded = { query, at: performance.now() };
  const response = await requestJson(`api/history?${query}`);
  if (query !== loaded.query) return;
  data = response;
  drawHistory();
}

getElement("measure").addEventListener("change", drawHistory);
for (const type of ["pointermove", "pointerleave"]) {
  chart.addEventListener(type, (event) => {
    cursorX = type === "pointermove" ? event.clientX - chart.getBoundingClientRect().left : null;
    drawHistory();
  });
}
new ResizeObserver(drawHistory).observe(chart);
