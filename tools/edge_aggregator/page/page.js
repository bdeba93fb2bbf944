const getElement = (id) => document.getElementById(id);
const timeFormat = new Intl.DateTimeFormat([], { dateStyle: "short", timeStyle: "medium" });
const formatTime = (unixTimeS) => (unixTimeS ? timeFormat.format(unixTimeS * 1000) : "");

function createElement(tag, content, properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...[content].flat());
  return node;
}

const createRow = (cells) => createElement("tr", cells.map((cell) => createElement("td", cell)));

function createCameraRow({ name, state, trunk, seen, cloned }) {
  const stateNodes = [createElement("span", state, { className: state === "online" ? "good" : "" })];
  if (cloned && state !== "revoked") {
    stateNodes.push(createElement("div", `a copy was refused ${formatTime(cloned)}`, { className: "bad" }));
  }
  return createRow([name, stateNodes, trunk?.slice(0, 12) ?? "", state === "online" ? "now" : formatTime(seen)]);
}

function createRoundRow({ ended, round, survivors, invited, seconds, outcome }) {
  const result = createElement("span", outcome, { className: survivors ? "" : "bad" });
  return createRow([formatTime(ended), round || "census", `${survivors} of ${invited}`, seconds.toFixed(1), result]);
}

function describeParticipants({ participants, participant_count: count }) {
  const summary = `${count} devices`;
  return participants ? createElement("details", [createElement("summary", summary), participants.join(", ")]) : summary;
}

function createErrorCells({ before, after, margin, change_margin: changeMargin }) {
  const change = after - before;
  const [verdict, className] = Math.abs(change) <= changeMargin ? ["within the noise", ""] : change < 0 ? ["better", "good"] : ["worse", "bad"];
  const formatError = (value) => `${Math.max(value, 0).toFixed(1)}\u00a0±\u00a0${margin.toFixed(1)}`;
  const text = `${change > 0 ? "+" : ""}${change.toFixed(2)}\u00a0±\u00a0${changeMargin.toFixed(2)}, ${verdict}`;
  return [formatError(before), formatError(after), createElement("span", text, { className })];
}

function createVersionTable(versions) {
  const headings = ["Version", "Took part", "Minutes", "Epsilon for each minute", "Error before", "Error after", "Change"];
  const rows = versions.toReversed().map(({ version, windows, report }) => {
    const cells = [
      version,
      report ? describeParticipants(report) : "not recorded",
      Math.round(windows),
      report ? report.epsilon ?? "no noise" : "",
      ...(report?.errors ? createErrorCells(report.errors) : ["not measured", "", ""]),
    ];
    const row = createRow(cells);
    headings.forEach((heading, index) => (row.cells[index].dataset.heading = heading));
    return row;
  });
  return [
    createElement("table", [createElement("thead", createElement("tr", headings.map((heading) => createElement("th", heading)))), createElement("tbody", rows)], { className: "versions" }),
    createElement("p", "Errors are people per frame on the run's own labelled minutes, from a noised sum, with 95% intervals.", { className: "note" }),
  ];
}

let shownModels;

function createModelCard({ trunk, version, versions, online, run, next_run }, minCameras) {
  const current = versions.find((entry) => entry.version === version);
  const lines = [
    current
      ? `Version ${version}, made ${formatTime(current.made)} from about ${Math.round(current.windows)} labelled minutes.`
      : "The shipped model is the current version.",
    "Each camera checks a version before it uses it, and does not report the result.",
    run ? (run.round ? `Round ${run.round} of ${run.rounds}.` : "Counting new labels.") : `Next run: ${formatTime(next_run)}.`,
  ];
  if (online < minCameras) lines.push(`Waiting for cameras: ${online} online, and a run needs ${minCameras}.`);
  return createElement("section", [
    createElement("h2", `Model for trunk ${trunk.slice(0, 12)}`),
    ...lines.map((line) => createElement("p", line)),
    ...(run ? [createElement("progress", [], { max: run.rounds + 1, value: run.round })] : []),
    ...(versions.length ? createVersionTable(versions) : []),
  ]);
}

function renderStatus({ cameras, models, rounds, epsilon, delta, min_cameras }) {
  const countCameras = (...states) => cameras.filter(({ state }) => states.includes(state)).length;
  getElement("summary").textContent = [
    `${countCameras("online")} of ${countCameras("online", "offline")} enrolled cameras are online.`,
    models.length ? "" : `A run needs ${min_cameras} with the same trunk.`,
    epsilon ? `Runs ask for epsilon ${epsilon} (delta ${delta}) of each labelled minute of one camera; a person seen in many minutes has a weaker guarantee.` : "Runs have no noise.",
    "Only sums over five or more cameras reach this server.",
  ].join(" ");
  // Only on a change, so that an open list of participants stays open.
  if (shownModels !== (shownModels = JSON.stringify(models))) {
    getElement("models").replaceChildren(...models.map((model) => createModelCard(model, min_cameras)));
  }
  getElement("cameras").replaceChildren(...cameras.map(createCameraRow));
  getElement("rounds").replaceChildren(...rounds.map(createRoundRow));
}

async function refreshStatus() {
  try {
    // The origin leaves out a login typed into the address, which fetch refuses.
    const response = await fetch(`${location.origin}/api/status`);
    if (!response.ok) throw new Error((await response.json()).error);
    renderStatus(await response.json());
    getElement("problem").hidden = true;
  } catch (error) {
    getElement("problem").textContent = `The aggregator does not answer (${error.message}). This page may be out of date.`;
    getElement("problem").hidden = false;
  }
  setTimeout(refreshStatus, 2000);
}

refreshStatus();
