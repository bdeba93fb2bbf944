// Polls /api/site, and reports the loss of the device itself as the highest alarm.

import { formatDuration, showAlarms, summarizeAlarms } from "./alarms.js";
import { requestJson } from "./api.js";
import { getElement, updateChildren } from "./dom.js";
import { formatTime } from "./format.js";
import { updateSound } from "./sound.js";
import { showTiles } from "./tiles.js";

const POLL_INTERVAL_MS = 450;
const OFFLINE_AFTER_MS = 3000;
const OFFLINE_ALARM = { key: "offline", severity: "critical" };
let site, isRequesting, displayError;
let [answeredAtMs, requestedAtMs] = [performance.now(), -Infinity];

function showState() {
  const silenceMs = performance.now() - answeredAtMs;
  const isOffline = silenceMs > OFFLINE_AFTER_MS;
  try {
    if (site) {
      showAlarms(site, isOffline);
      showTiles(site, isOffline);
    }
    displayError = null;
  } catch (error) {
    if (!displayError) reportError(error);
    displayError = error;
  }
  let state = site ? summarizeAlarms(site.alarms) : { level: "unknown", headline: "Connecting", summary: "" };
  if (isOffline) {
    const summary = `No answer from the device for ${formatDuration(Math.floor(silenceMs / 1000))}. Nothing here is live.`;
    state = { level: "critical", headline: "CONNECTION LOST", summary };
  } else if (displayError) {
    state = { level: "critical", headline: "DISPLAY FAILED", summary: "Parts of this page are not live. Reload it." };
  }
  document.body.classList.toggle("offline", isOffline);
  getElement("state").dataset.level = state.level;
  updateChildren(getElement("headline"), state.headline);
  updateChildren(getElement("summary"), state.summary);
  updateChildren(getElement("clock"), formatTime(new Date()));
  const alarms = site?.alarms.filter((alarm) => alarm.active && !alarm.acknowledgement) ?? [];
  getElement("state").classList.toggle("new", isOffline || alarms.some(({ severity }) => severity === "critical"));
  document.title = `${state.headline} · edge-agent`;
  updateSound(isOffline || displayError ? [OFFLINE_ALARM] : alarms);
}

async function refreshSite() {
  [isRequesting, requestedAtMs] = [true, performance.now()];
  try {
    site = await requestJson("api/site", "GET", undefined, {}, OFFLINE_AFTER_MS);
    answeredAtMs = performance.now();
  } catch {
    // `showState` reports the silence.
  }
  isRequesting = false;
  showState();
}

function setWallMode(isWall) {
  document.body.classList.toggle("wall", isWall);
  getElement("wall").textContent = isWall ? "Exit wall mode" : "Wall mode";
  const query = new URLSearchParams(location.search);
  if (isWall) query.set("wall", "1");
  else query.delete("wall");
  history.replaceState(null, "", `${location.pathname}${query.size ? `?${query}` : ""}`);
  keepScreenOn();
}

function keepScreenOn() {
  if (document.body.classList.contains("wall")) navigator.wakeLock?.request().catch(console.warn);
}

// "/#CAMERA" is a camera's live page. With no camera, "/live" serves this page.
if (location.hash.length > 1 && !location.pathname.endsWith("/live")) location.replace(`live${location.hash}`);
else setWallMode(new URLSearchParams(location.search).has("wall"));

getElement("wall").addEventListener("click", () => {
  const isWall = !document.body.classList.contains("wall");
  setWallMode(isWall);
  (isWall ? document.documentElement.requestFullscreen?.() : document.exitFullscreen?.())?.catch(console.warn);
});
document.addEventListener("visibilitychange", keepScreenOn);
addEventListener("redraw", showState);
// A browser does not freeze a hidden tab that holds a lock.
navigator.locks?.request("overview", { mode: "shared" }, () => new Promise(() => {})).catch(console.warn);

function handleTick() {
  if (!isRequesting && performance.now() - requestedAtMs >= POLL_INTERVAL_MS) refreshSite();
  else if (performance.now() - answeredAtMs > OFFLINE_AFTER_MS) showState();
}

new Worker(new URL("ticker.js", import.meta.url)).addEventListener("message", handleTick);
setInterval(handleTick, 500); // In case the worker's script does not load.
handleTick();
