// The alarm tone. A browser plays none until the user has clicked on the page, so the page asks for that.

import { getElement } from "./dom.js";

const TONES_HZ = { critical: [990, 740, 990, 740], warning: [880, 880], fault: [520, 390], busy: [660] };
const REPEAT_INTERVAL_MS = { critical: 2000, warning: 5000, fault: 10000 };
const TONE_S = 0.18;
const isEnabled = new URLSearchParams(location.search).get("sound") !== "0";
const context = isEnabled ? new AudioContext() : null;
let [heardKeys, silencedKeys] = [new Set(), new Set()];
let playedAtMs = -Infinity;

function playTones(severity) {
  playedAtMs = performance.now();
  TONES_HZ[severity].forEach((frequency, index) => {
    const startS = context.currentTime + index * TONE_S * 1.25;
    const oscillator = new OscillatorNode(context, { type: "triangle", frequency });
    const volume = new GainNode(context);
    volume.gain.setValueAtTime(0.5, startS).exponentialRampToValueAtTime(0.05, startS + TONE_S);
    oscillator.connect(volume).connect(context.destination);
    oscillator.start(startS);
    oscillator.stop(startS + TONE_S);
  });
}

/** Sound each new alarm, and repeat the highest. `alarms` are unacknowledged and active, highest first. */
export function updateSound(alarms) {
  const isRunning = context?.state === "running";
  getElement("enable-sound").hidden = !isEnabled || isRunning;
  const keys = new Set(alarms.map(({ key }) => key));
  silencedKeys = new Set([...silencedKeys].filter((key) => keys.has(key)));
  const audible = isRunning ? alarms.filter(({ key, severity }) => severity in TONES_HZ && !silencedKeys.has(key)) : [];
  const repeated = audible.find(({ severity }) => severity in REPEAT_INTERVAL_MS);
  const isRepeatDue = repeated && performance.now() - playedAtMs >= REPEAT_INTERVAL_MS[repeated.severity];
  const due = audible.find(({ key }) => !heardKeys.has(key)) ?? (isRepeatDue && repeated);
  if (due) playTones(due.severity);
  if (isRunning) heardKeys = keys;
  getElement("silence").hidden = !repeated;
}

getElement("silence").addEventListener("click", () => (silencedKeys = new Set(heardKeys)));
for (const type of ["click", "keydown"]) addEventListener(type, () => context?.resume());
