export const LEVELS = ["busy", "warning", "critical"];
export const WHOLE_VIEW_COLOR = "#e9eff6";
const COLORS = ["#4fd8c4", "#6aaeff", "#e59bf0", "#b5dd6b", "#f0b8a0", "#9d9bff"];

/** Zones keep one color on the image, in the list and in the chart. */
export const getSeriesColor = (index) => COLORS[index % COLORS.length];

/** An unknown value is a dash, never 0. */
export const formatNumber = (value, digits = 0) => (value == null ? "–" : value.toFixed(digits));

export const formatDensity = (value) => formatNumber(value, value < 0.995 ? 2 : 1);

export function formatTime(date, { seconds = true, day = false } = {}) {
  return date.toLocaleString([], {
    ...(day && { month: "short", day: "numeric" }),
    ...(seconds && { second: "2-digit" }),
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
  });
}

/** With several cameras, a zone's label alone does not identify the location. */
export function prefixCameraLabel({ camera, zone, message }, cameras) {
  return zone && Object.keys(cameras).length > 1 ? `${cameras[camera]?.label ?? camera}: ${message}` : message;
}

export const toSentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}`.replace(/\.?$/, ".");

export const isMotionAlert = ({ measure }) => ["counterflow", "stoppage", "pressure"].includes(measure);

const HEADINGS = ["up", "up-right", "right", "down-right", "down", "down-left", "left", "up-left"];

/** Describe the known motion figures of a zone or a line. Returns "" if there are none. */
export function formatMotion({ speed, direction, flow, flow_per_m: flowPerM, pressure }) {
  const parts = [
    speed != null && `${formatNumber(speed, 1)} m/s`,
    direction != null && `heading ${HEADINGS[Math.round(direction / 45) % 8]}`,
    flow != null && `${formatNumber(flow)} a minute`,
    flowPerM != null && `${formatNumber(flowPerM, 1)} a minute per m`,
    pressure != null && `pressure\u00a0${formatNumber(pressure, 3)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
