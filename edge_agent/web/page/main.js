// Polls the device and passes each response to the parts of the page.

import { requestJson, startPolling } from "./api.js";
import { showBanners } from "./banners.js";
import { openAddDialog, openSettingsDialog } from "./cameras.js";
import { getElement } from "./dom.js";
import { Editor } from "./editor.js";
import { refreshHistory } from "./history.js";
import { showCameras, showEvents, showHealth, showReadings } from "./panels.js";
import { drawShapes, playStream } from "./stage.js";

const state = { cameras: {}, camera: null, status: null, scene: null, editing: false, draft: null };
const redraw = () => drawShapes(state);
const editor = new Editor(state, redraw);
new ResizeObserver(redraw).observe(getElement("stage"));

async function refreshDetails() {
  const { camera, scene: previousScene } = state;
  if (!camera || document.hidden) return;
  const scene = await requestJson(`api/cameras/${camera}`);
  // A save that finished meanwhile has set a newer scene.
  if (camera !== state.camera || previousScene !== state.scene) return;
  if (previousScene) editor.rotateDraft(scene.rotate - previousScene.rotate);
  state.scene = scene;
  getElement("camera-settings").disabled = false;
  const views = getElement("views");
  for (const button of views.children) button.disabled = scene.heat_only && button.value !== "heat";
  if (scene.heat_only) views.querySelector("[value=heat]:not([aria-pressed=true])")?.click();
  redraw();
  showEvents((await requestJson("api/events?limit=50")).events, state.cameras);
  if (camera === state.camera) await refreshHistory(camera, state.status);
}

function selectCamera(camera) {
  Object.assign(state, { camera, scene: null });
  getElement("camera-settings").disabled = true;
  history.replaceState(null, "", `#${camera}`);
  editor.setEditing(false);
  playStream(camera);
  refreshDetails().catch(console.warn);
}

async function refreshStatus() {
  const device = await requestJson("api/status").catch(() => null);
  if (device) {
    state.cameras = device.cameras;
    const requested = state.camera ?? (location.hash.slice(1) || new URLSearchParams(location.search).get("camera"));
    const camera = Object.hasOwn(device.cameras, requested) ? requested : Object.keys(device.cameras)[0];
    if (camera !== state.camera) selectCamera(camera);
    else if (!state.status) playStream(camera); // The stream ended when the device went offline.
    getElement("teach").href = `page/label.html?camera=${camera}`;
    getElement("teach").hidden = !("learning" in device.health);
  }
  state.status = device?.cameras[state.camera];
  showCameras(state.cameras, state.camera, Boolean(device), (id) => {
    if (id !== state.camera && editor.confirmDiscard()) selectCamera(id);
  });
  showBanners(device, (camera) => requestJson(`api/cameras/${camera}/viewpoint`, "PUT"));
  showReadings(state.status);
  showHealth(device, state.status);
  redraw();
}

getElement("add-camera").addEventListener("click", () =>
  openAddDialog(async (camera) => {
    await refreshStatus();
    if (editor.confirmDiscard()) selectCamera(camera);
  }),
);
getElement("camera-settings").addEventListener("click", () => {
  if (!state.status || !state.scene) return;
  openSettingsDialog(state.camera, state.status, state.scene.rotate, async () => {
    await refreshStatus();
    await refreshDetails();
  });
});

startPolling(refreshStatus, 400);
startPolling(refreshDetails, 2000);
