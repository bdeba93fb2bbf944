// The labelling page: step through a camera's kept frames, correct the dots, train.

import { requestJson, startPolling } from "./api.js";
import { getElement, updateChildren, html } from "./dom.js";
import "./menu.js";
import { PointEditor } from "./points.js";

const cameras = (await requestJson("../api/status")).cameras;
const requestedCamera = new URLSearchParams(location.search).get("camera");
const camera = Object.hasOwn(cameras, requestedCamera) ? requestedCamera : Object.keys(cameras)[0];
const base = `../api/cameras/${camera}`;
const board = new PointEditor(getElement("board"), showSampleState);
const MIN_LIFETIME_S = 3600;
const REPEATABLE_ACTIONS = ["undo", "zoom-in", "zoom-out"];
let samples = [];
let notice = null;
let currentSample = null;
let queue = Promise.resolve();

/** Actions run one at a time, so that fast keys cannot save dots onto the wrong frame. */
function enqueueAction(action) {
  queue = queue.then(() => (notice = null)).then(action).then(() => showError(notice), (error) => showError(error.message));
  return queue;
}

function showError(message) {
  getElement("problem").textContent = message;
  getElement("problem").hidden = !message;
}

const getSampleIndex = () => samples.findIndex(({ name }) => name === currentSample?.name);

function showSampleState() {
  getElement("dots").textContent = currentSample ? board.points.length : 0;
  const [text, level] = board.edited ? ["not saved", "busy"]
    : currentSample?.labelled ? ["labelled", "normal"] : ["the model's suggestion", "unknown"];
  Object.assign(getElement("state"), { textContent: text, hidden: !currentSample }).dataset.level = level;
  getElement("position").textContent = currentSample
    ? `Frame ${getSampleIndex() + 1} of ${samples.length}, ${new Date(currentSample.taken).toLocaleString()}` : "";
  getElement("board").toggleAttribute("hidden", !currentSample);
  getElement("empty").hidden = !!currentSample;
  getElement("undo").disabled = !board.edited;
  for (const id of ["save", "erase", "erase-all", "previous", "next", "count", "save-count", "nobody"]) getElement(id).disabled = !currentSample;
}

async function openSample(sample) {
  if (sample) {
    const image = Object.assign(new Image(), { src: `${base}/samples/${sample.name}.jpg` });
    const [details] = await Promise.all([requestJson(`${base}/samples/${sample.name}`), image.decode()]);
    currentSample = details;
    board.showImage(image, details.points);
  } else {
    currentSample = null;
    showSampleState();
  }
}

/** Throws if the page must stay on this frame. A frame that no longer exists leaves a notice. */
async function savePoints(label = { points: board.points }) {
  const { name, revision } = currentSample;
  try {
    Object.assign(currentSample, await requestJson(`${base}/samples/${name}`, "PUT", { ...label, revision }));
  } catch (error) {
    if (error.status === 404) return void (notice = "That frame had expired or was erased, so its dots were not saved.");
    if (error.status !== 409) throw error;
    await openSample(currentSample);
    throw new Error("Not saved: this frame was changed in another window. These are the newer dots.");
  }
}

async function loadSamples() {
  ({ samples } = await requestJson(`${base}/samples`));
}

/**
 * Of the frames that are not about to expire, return the one on which the two models disagree most.
 * Without model labels, return the one furthest in time from any label, since neighbours look alike.
 */
function findMostUsefulSample() {
  const times = samples.filter((s) => s.labelled).map((s) => Date.parse(s.taken));
  const getDistanceMs = (sample) => Math.min(...times.map((time) => Math.abs(time - Date.parse(sample.taken))));
  const unlabelled = samples.filter((sample) => !sample.labelled);
  const minLifetimeS = Math.min(MIN_LIFETIME_S, Math.max(...unlabelled.map((sample) => sample.expires_in_s)));
  const lasting = unlabelled.filter((sample) => sample.expires_in_s >= minLifetimeS);
  const compared = lasting.filter((sample) => sample.disagreement != null);
  const candidates = compared.length ? compared.map((sample) => [sample.disagreement, sample]) : lasting.map((sample) => [getDistanceMs(sample), sample]);
  return candidates.reduce((best, next) => (next[0] >= best[0] ? next : best), [-1, null])[1];
}

async function saveAndOpen(selectSample) {
  if (currentSample && board.edited) await savePoints();
  await loadSamples();
  await openSample(await selectSample());
}

const findFallbackSample = () => findMostUsefulSample() ?? samples[getSampleIndex()] ?? samples[0];

async function keepLiveFrame() {
  const sample = await requestJson(`${base}/samples`, "POST", {});
  await loadSamples();
  return sample;
}

async function eraseSamples(path) {
  await requestJson(path, "DELETE").catch((error) => {
    if (error.status !== 404) throw error;
  });
  await loadSamples();
  await openSample(findFallbackSample());
}

const stepThroughSamples = (offset) => saveAndOpen(() => samples.at((Math.max(getSampleIndex(), 0) + offset) % samples.length));

async function saveAndAdvance(label) {
  if (!currentSample) return;
  await savePoints(label);
  await loadSamples();
  await openSample(findFallbackSample());
}

const actions = {
  save: () => saveAndAdvance(),
  nobody: () => saveAndAdvance({ points: [] }),
  previous: () => stepThroughSamples(-1),
  next: () => stepThroughSamples(1),
  keep: () => saveAndOpen(keepLiveFrame),
  async erase() {
    if (currentSample.labelled && !confirm("Erase this frame and its labels?")) return;
    await eraseSamples(`${base}/samples/${currentSample.name}`);
  },
  async "erase-all"() {
    if (confirm("Erase all kept frames of this camera, with their labels? Its model stays.")) await eraseSamples(`${base}/samples`);
  },
  async train() {
    await saveAndOpen(() => samples[getSampleIndex()] ?? findFallbackSample());
    showLearningSummary(await requestJson(`${base}/learning/train`, "POST", {}));
  },
  rollback: async () => showLearningSummary(await requestJson(`${base}/learning/rollback`, "POST", {})),
  undo: () => board.undo(),
  "zoom-in": () => board.zoom(1.5),
  "zoom-out": () => board.zoom(1 / 1.5),
};

const keys = {
  enter: actions.save, arrowleft: actions.previous, arrowright: actions.next, k: actions.keep,
  z: actions.undo, y: () => board.redo(), c: () => board.clear(),
  "+": actions["zoom-in"], "=": actions["zoom-in"], "-": actions["zoom-out"], 0: () => board.zoom(0),
};

function showLearningSummary({ keep_frames: keepsFrames, frames, labelled, live, last, activity, problem, source, expiry_warning: expiryWarning }) {
  const buildMetric = (name, value) => html("div", {}, html("b", {}, value.toFixed(1)), html("small", {}, name));
  const measured = live?.mae_after != null;
  const stages = live?.mae_shipped == null ? [["before", live?.mae_before], ["after", live?.mae_after]]
    : [["shipped", live.mae_shipped], ["fleet", live.mae_fleet], ["personal", source === "personal" ? live.mae_after : null]];
  updateChildren(getElement("errors"), measured
    ? stages.filter(([, value]) => value != null).map(([name, value]) => buildMetric(name, value))
    : html("p", {}, source === "fleet" ? "The fleet's model is live." : "The shipped model is live."));
  const kind = live?.model_labelled ? "model-labelled" : "labelled";
  const method = measured ? `People per frame, on ${live.labelled} held-out ${kind} frames${live.pooled ? `, ${live.pooled} of them from other cameras` : ""}. ` : "";
  getElement("progress").textContent = `${method}${labelled} of ${frames} kept frames are labelled.`;
  getElement("outcome").textContent = activity ? `${activity}…` : problem ?? last?.message ?? "";
  Object.assign(getElement("expiry"), { textContent: expiryWarning?.replace(/^./, (letter) => letter.toUpperCase()), hidden: !expiryWarning });
  getElement("train").disabled = !!activity;
  getElement("rollback").disabled = !live;
  getElement("keep").disabled = !keepsFrames;
  getElement("empty").textContent = keepsFrames ? "No frames yet. Keep the live frame, or wait for the next sample."
    : "This device keeps no frames. To teach it, set keep_frames = true under [learning] in its config.";
}

for (const [id, action] of Object.entries(actions)) {
  getElement(id).addEventListener("click", (event) => {
    if (event.detail) event.target.blur(); // After a mouse click, Enter still means "save".
    if (event.detail < 2 || REPEATABLE_ACTIONS.includes(id)) enqueueAction(action);
  });
}
getElement("count-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const count = getElement("count").valueAsNumber;
  event.target.reset();
  enqueueAction(() => saveAndAdvance({ count }));
});
addEventListener("keydown", (event) => {
  if (event.target.closest("input")) return;
  const key = event.key.toLowerCase();
  const hasModifier = event.altKey || ((event.ctrlKey || event.metaKey) && !"zy".includes(key));
  if (key === "h") getElement("board").classList.add("bare");
  if (!keys[key] || hasModifier || (key === "k" && event.repeat) || (key === "enter" && (event.repeat || event.target.closest("button, a")))) return;
  event.preventDefault();
  enqueueAction(keys[key]);
});
addEventListener("keyup", () => getElement("board").classList.remove("bare"));
addEventListener("beforeunload", (event) => currentSample && board.edited && event.preventDefault());

if (Object.keys(cameras).length > 1) {
  updateChildren(getElement("cameras"), Object.entries(cameras).map(([id, { label }]) =>
    html("button", { "aria-pressed": `${id === camera}`, onclick: () => (location.search = `camera=${id}`) }, label)));
}
startPolling(async () => {
  const summary = await requestJson(`${base}/learning`);
  showLearningSummary(summary);
  if (!currentSample && summary.frames) await enqueueAction(() => currentSample || saveAndOpen(findFallbackSample));
}, 1000);
