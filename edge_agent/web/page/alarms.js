// The overview's alarm list, and the state of the whole site in words.

import { requestJson } from "./api.js";
import { getElement, html, updateChildren, updateKeyedChildren } from "./dom.js";
import { formatDensity, formatNumber, toSentence } from "./format.js";

/** For each severity: its color, its name, and its noun in the summary. */
const SEVERITIES = {
  critical: ["critical", "Critical", "critical"],
  warning: ["warning", "Warning", "warning"],
  fault: ["fault", "Fault", "with a fault"],
  busy: ["busy", "Busy", "busy"],
  unknown: ["unknown", "Unknown", "unknown"],
  forecast: ["busy", "Rising", "rising"],
  unarmed: ["unarmed", "Not armed", "not armed"],
  notice: ["unarmed", "Check", "to check"],
};
const pendingKeys = new Set();
let latest;

export const describeSeverity = (severity) => ({ level: SEVERITIES[severity][0], text: SEVERITIES[severity][1] });
const needsAcknowledgement = (alarm) => alarm.incident_ids.length > 0 && !alarm.acknowledgement;
export const buildPill = ({ level, text }) => html("span", { class: "pill", "data-level": level }, text);

/** Return the site's color, headline and summary. It is "normal" only if `alarms` is empty. */
export function summarizeAlarms(alarms) {
  const active = alarms.filter((alarm) => alarm.active);
  const unacknowledgedCount = alarms.filter(needsAcknowledgement).length;
  const parts = Object.entries(SEVERITIES).map(([severity, [, , noun]]) => {
    const count = active.filter((alarm) => alarm.severity === severity).length;
    return count && `${count} ${noun}`;
  });
  const summary = [...parts, unacknowledgedCount && `${unacknowledgedCount} to acknowledge`].filter(Boolean).join(" · ");
  if (!alarms.length) return { level: "normal", headline: "All normal", summary };
  if (!active.length) return { level: "unknown", headline: "No active alarm", summary };
  const { level, text } = describeSeverity(active[0].severity);
  return { level, headline: `${text}: ${active[0].location}`, summary };
}

export function formatDuration(seconds) {
  if (seconds < 60) return `${Math.max(Math.floor(seconds), 0)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

const isHeldByPeer = (alarm) => Boolean(latest.peers[alarm.device]?.has_incidents);

async function acknowledgeAlarm(key) {
  const alarm = latest.alarms.find((other) => other.key === key);
  if (!alarm) return;
  const [prefix, note] = [isHeldByPeer(alarm) ? `api/peers/${alarm.device}` : "api", getElement("note").value];
  pendingKeys.add(key);
  getElement("problem").textContent = "";
  try {
    for (const id of alarm.incident_ids) {
      await requestJson(`${prefix}/incidents/${encodeURIComponent(id)}/acknowledge`, "POST", { note }, {}, 8000);
    }
    getElement("note").value = "";
  } catch (error) {
    getElement("problem").textContent = `Not acknowledged. ${toSentence(error.message)}`;
  }
  pendingKeys.delete(key);
}

function listDetails(alarm, isOffline) {
  const { active, value, measure, acknowledgement, incident_ids: ids, start_s: startS } = alarm;
  const age = startS != null && formatDuration(new Date(latest.time) / 1000 - startS);
  if (!active) return [`Ended; began ${age} ago`, ids.length > 1 && `${ids.length} incidents`];
  const valueText = measure === "count" ? formatNumber(value) : `${formatDensity(value)} per m²`;
  const isStale = alarm.stale || isOffline;
  return [
    isStale ? "Last known state" : ["count", "density"].includes(measure) && `Now ${value == null ? "unknown" : valueText}`,
    age && !isStale && `for ${age}`,
    acknowledgement && `acknowledged${acknowledgement.by ? ` by ${acknowledgement.by}` : ""}`,
  ];
}

function createRow(key) {
  const button = html("button", { class: "primary operator-only", onclick: () => acknowledgeAlarm(key) }, "Acknowledge");
  return html("li", {}, html("div", { class: "what" }), html("small"), html("a", {}, "Incident"), button);
}

function updateRow(row, alarm, isOffline) {
  const [what, details, link, button] = row.children;
  const badge = describeSeverity(alarm.severity);
  row.dataset.level = badge.level;
  row.classList.toggle("new", alarm.active && needsAcknowledgement(alarm));
  row.classList.toggle("ended", !alarm.active);
  updateChildren(what, buildPill(badge), html("b", {}, alarm.location), html("p", {}, alarm.message));
  updateChildren(details, listDetails(alarm, isOffline).filter(Boolean).join(" · "));
  const root = isHeldByPeer(alarm) ? `${latest.peers[alarm.device].url}/` : "";
  link.href = `${root}page/incidents.html#${encodeURIComponent(alarm.incident_ids[0])}`;
  link.target = "_blank"; // Leaving the page would end its sound.
  link.hidden = !alarm.incident_ids.length;
  button.hidden = !needsAcknowledgement(alarm);
  button.disabled = isOffline || pendingKeys.has(alarm.key);
}

/** Show the `alarms` of a response of /api/site. */
export function showAlarms(site, isOffline) {
  latest = site;
  const list = getElement("alarms");
  list.dataset.placeholder = isOffline ? "Unknown." : "No alarm. Every camera is counting and armed.";
  updateKeyedChildren(list, site.alarms, createRow, (row, alarm) => updateRow(row, alarm, isOffline));
  const bottom = list.getBoundingClientRect().bottom;
  const clippedCount = [...list.children].filter((row) => row.getBoundingClientRect().bottom > bottom + 1).length;
  Object.assign(getElement("overflow"), { textContent: `${clippedCount} more below`, hidden: !clippedCount });
}
