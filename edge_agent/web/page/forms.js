// For each editable table: its hint, its form fields, and how to read the table from them.

import { html } from "./dom.js";
import { LEVELS } from "./format.js";

const DEFAULT_ALERTS = { density: [2, 4, 5], count: [], hold_s: 5, forecast_s: 60 };

const buildNumberField = (text, name, value, attributes = {}) =>
  html("label", {}, text, html("input", { name, value, type: "number", min: 0, step: "any", ...attributes }));
const buildFieldset = (title, ...fields) => html("fieldset", {}, html("legend", {}, title), fields);
const buildNameField = (value) =>
  html("label", {}, "Name", html("input", { name: "label", value, required: true, maxlength: 80 }));
const readNumber = (data, name) => (data.get(name) === "" ? undefined : Number(data.get(name)));

/** `densityHint` says what the density levels still need, if anything. */
function buildAlertFields(alerts = DEFAULT_ALERTS, densityHint = null) {
  const buildLevelFields = (measure) =>
    LEVELS.map((level, index) => buildNumberField(level, `${measure}-${level}`, alerts[measure][index]));
  return [
    buildFieldset("Alert at people per m²", buildLevelFields("density")),
    densityHint && html("p", { class: "hint" }, densityHint),
    buildFieldset("Alert at a number of people", buildLevelFields("count")),
    buildFieldset("Alert at counterflow", buildNumberField("people against the arrow", "counterflow", alerts.counterflow ?? 3, { min: 1 })),
    html("div", { class: "buttons direction" }),
    buildFieldset(
      "Alert on a dense crowd’s motion, once calibrated",
      buildNumberField("stoppage from, per m²", "stoppage_density", alerts.stoppage_density, { placeholder: "off; try 3" }),
      buildNumberField("pressure, per s²", "pressure", alerts.pressure, { placeholder: "off; try 0.02" }),
    ),
    buildFieldset(
      "Timing, in seconds",
      buildNumberField("hold", "hold_s", alerts.hold_s),
      buildNumberField("warn ahead", "forecast_s", alerts.forecast_s),
    ),
  ];
}

/** `arrow` holds the points of the direction that have been drawn. */
function readAlerts(data, arrow) {
  if (arrow.length === 1) throw new Error("Click the tip of the direction’s arrow on the picture.");
  const readLevels = (measure) => {
    const values = LEVELS.map((level) => readNumber(data, `${measure}-${level}`));
    const levelValues = values.slice(0, values.findLastIndex((value) => value !== undefined) + 1);
    if (levelValues.includes(undefined)) throw new Error("Fill in the levels from the left, starting with busy.");
    return levelValues;
  };
  const density = readLevels("density");
  return {
    // The daemon refuses explicit density levels that it cannot evaluate, but not the default ones.
    density: String(density) === String(DEFAULT_ALERTS.density) ? undefined : density,
    count: readLevels("count"),
    hold_s: readNumber(data, "hold_s"),
    forecast_s: readNumber(data, "forecast_s"),
    ...(arrow.length && { direction: arrow, counterflow: readNumber(data, "counterflow") }),
    stoppage_density: readNumber(data, "stoppage_density"),
    pressure: readNumber(data, "pressure"),
  };
}

const buildRectangle = (width, depth) => [[0, 0], [width, 0], [width, depth], [0, depth]];

function buildCalibrationFields({ ground_m: ground, camera_height_m: height }) {
  const sides = ground && String(ground) === String(buildRectangle(...ground[2])) ? ground[2] : [];
  // Points that were surveyed by hand need not form a rectangle; empty lengths keep them.
  const attributes = ground ? { placeholder: "as in the file" } : { required: true };
  return [
    buildFieldset(
      "The rectangle, in metres",
      buildNumberField("from 1 to 2", "width", sides[0], attributes),
      buildNumberField("from 2 to 3", "depth", sides[1], attributes),
    ),
    buildNumberField("Camera height in metres, if you know it", "camera_height_m", height),
  ];
}

function readCalibration(data, { saved, frameSize }) {
  const sides = [readNumber(data, "width"), readNumber(data, "depth")];
  if (!frameSize) throw new Error("The camera has no image. Calibrate when it is back.");
  if (Boolean(sides[0]) !== Boolean(sides[1])) throw new Error("Give both lengths.");
  return {
    ground_m: sides[0] ? buildRectangle(...sides) : saved.ground_m,
    frame_size: frameSize,
    camera_height_m: readNumber(data, "camera_height_m"),
    head_height_m: saved.head_height_m,
  };
}

const defineMask = (kind, title, hint) => ({
  title,
  table: "masks",
  corners: [3, 64],
  hint: `Click around the area. ${hint}`,
  buildFields: (saved) => buildNameField(saved.label),
  readTable: (data) => ({ label: data.get("label"), kind }),
});

export const FORMS = {
  zone: {
    title: "Zone",
    table: "zones",
    corners: [3, 64],
    hint: "Click each corner; drag to adjust. Outline the floor if the camera is calibrated, otherwise the heads.",
    buildFields: (saved, isCalibrated) => [
      buildNameField(saved.label),
      buildNumberField("Floor area in m², unless the camera is calibrated", "area_m2", saved.area_m2),
      buildAlertFields(saved.alerts, !isCalibrated && "These levels apply only with a floor area or a calibration."),
    ],
    readTable: (data, { arrow }) => ({
      label: data.get("label"),
      area_m2: readNumber(data, "area_m2"),
      alerts: readAlerts(data, arrow),
    }),
  },
  line: {
    title: "Line",
    table: "lines",
    corners: [2, 2],
    hint: "Click both ends, on the floor. The arrow points the way that counts as “in”.",
    buildFields: (saved) => buildNameField(saved.label),
    readTable: (data) => ({ label: data.get("label") }),
  },
  ignore: defineMask("ignore", "Ignore mask", "Nobody in it is counted."),
  privacy: defineMask("privacy", "Privacy mask", "It is painted over before anything is counted, shown or stored."),
  calibration: {
    title: "Calibration",
    table: "calibration",
    single: true,
    corners: [4, 4],
    hint: "To measure it yourself, click the four corners of a large rectangle on the floor, in order around it.",
    buildFields: buildCalibrationFields,
    readTable: readCalibration,
  },
  alerts: {
    title: "Whole-view alerts",
    table: "alerts",
    single: true,
    hint: "Levels per m² apply to the densest spot, once the camera is calibrated.",
    buildFields: (saved, isCalibrated) =>
      buildAlertFields(saved, !isCalibrated && "These levels do not apply: the camera is not calibrated."),
    readTable: (data, { arrow }) => readAlerts(data, arrow),
  },
};

const FIELD_NAMES = {
  "alerts.density": "Alert at people per m²",
  "alerts.count": "Alert at a number of people",
  "alerts.counterflow": "People against the arrow",
  "alerts.pressure": "Pressure",
  stoppage_density: "Stoppage",
  area_m2: "Floor area",
  camera_height_m: "Camera height",
  head_height_m: "Head height",
  ground_m: "Rectangle lengths",
  frame_size: "Image size",
  hold_s: "Hold",
  forecast_s: "Warn ahead",
  label: "Name",
  points: "Points",
  zones: "Zones",
  masks: "Masks",
  lines: "Lines",
};
const KEY_PATTERN = new RegExp(`\`?(${Object.keys(FIELD_NAMES).filter((key) => /[_.]/.test(key)).join("|")})\`?`, "g");

/** Return an API error's text with the form's field names instead of config keys. */
export function describeError({ message, problems = [{ keys: [], message }] }) {
  const describeProblem = ({ keys, message: text }) => {
    const tableKeys = keys[0] === "cameras" ? keys.slice(2) : keys;
    // The second key of a shape's path is its id, which could equal a field's key.
    const isShape = ["zones", "masks", "lines"].includes(tableKeys[0]) && tableKeys.length > 1;
    const fieldKeys = tableKeys.slice(isShape ? 2 : 0);
    const key = [fieldKeys.slice(0, 2).join("."), ...fieldKeys].find((name) => Object.hasOwn(FIELD_NAMES, name));
    const sentence = text
      .replace(KEY_PATTERN, (_, name) => `“${FIELD_NAMES[name]}”`)
      .replace(/^Input should/, "it must")
      .replace(/\.?$/, ".");
    return key ? `${FIELD_NAMES[key]}: ${sentence}` : sentence[0].toUpperCase() + sentence.slice(1);
  };
  return [...new Set(problems.map(describeProblem))].join("\n");
}
