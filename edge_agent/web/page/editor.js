// Draw and change zones, lines, masks and the calibration.

import { requestJson } from "./api.js";
import { getElement, html } from "./dom.js";
import { buildEstimatePanel } from "./floor_estimate.js";
import { FORMS, describeError } from "./forms.js";

const GRAB_PX = 18;
const SNAP_PX = 9;
const PRECONDITION_FAILED = 412;
const panel = getElement("editor");
const layer = getElement("shapes");
const buildButton = (text, onclick, attributes = {}) =>
  html("button", { type: "button", onclick, ...attributes }, text);

/** Ids key the history. The random suffix keeps a new shape or camera from taking a deleted one's id. */
export function generateId(label, fallback) {
  const unaccented = label.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  const stem = unaccented.match(/[a-z0-9]+/g)?.join("-").slice(0, 33) ?? fallback;
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  return `${stem}-${random.toString(36).padStart(6, "0").slice(-6)}`;
}

/** Works on the page's shared `state`, and calls `redraw` when the shapes change. */
export class Editor {
  #state;
  #redraw;
  #draggedIndex = -1;
  #initialDraft = null;

  constructor(state, redraw) {
    this.#state = state;
    this.#redraw = redraw;
    getElement("edit").addEventListener("click", () => this.confirmDiscard() && this.setEditing(!state.editing));
    layer.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    layer.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    layer.addEventListener("lostpointercapture", () => (this.#draggedIndex = -1));
    document.addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && state.draft && this.confirmDiscard()) this.setEditing(true);
    });
    addEventListener("reviewcalibration", () => {
      this.setEditing(true);
      if (state.editing) this.#openForm(FORMS.calibration);
    });
    addEventListener("beforeunload", (event) => this.#hasUnsavedChanges && event.preventDefault());
  }

  /** Return true if the draft may be dropped: it is unchanged, or the operator agrees. */
  confirmDiscard() {
    if (!this.#hasUnsavedChanges) return true;
    return confirm(`${this.#state.draft.title}: your changes are not saved and not in effect. Discard them?`);
  }

  /** Open or close the editor. Drops the draft. */
  setEditing(editing) {
    editing &&= Boolean(this.#state.scene);
    Object.assign(this.#state, { editing, draft: null });
    panel.hidden = !editing;
    document.body.classList.toggle("editing", editing);
    getElement("readings").hidden = editing;
    getElement("edit").textContent = editing ? "Done" : "Edit zones";
    if (editing) this.#showTableList();
    this.#redraw();
  }

  /** Move the draft's points with an image that was rotated clockwise by `degrees`. */
  rotateDraft(degrees) {
    const { points = [], arrow = [] } = this.#state.draft ?? {};
    for (let remaining = (degrees + 360) % 360; remaining > 0; remaining -= 90) {
      for (const list of [points, arrow]) list.forEach(([x, y], index) => (list[index] = [1 - y, x]));
    }
  }

  get #hasUnsavedChanges() {
    return Boolean(this.#state.draft) && this.#serializeDraft() !== this.#initialDraft;
  }

  #serializeDraft() {
    const { points, arrow } = this.#state.draft;
    return JSON.stringify([points, arrow, ...new FormData(panel.querySelector("form"))]);
  }

  #showTableList() {
    const { scene } = this.#state;
    const buildRow = (text, note, form, id) =>
      html("li", {}, buildButton([text, html("small", {}, note)], () => this.#openForm(form, id)));
    const shapeRows = ["zones", "lines", "masks"].map((table) =>
      Object.entries(scene[table]).map(([id, saved]) => {
        const form = FORMS[saved.kind ?? table.slice(0, -1)];
        return buildRow(saved.label || id, form.title, form, id);
      }),
    );
    const addButtons = ["zone", "line", "ignore", "privacy"].map((name) =>
      buildButton(`+ ${FORMS[name].title}`, () => this.#openForm(FORMS[name])),
    );
    const heightM = scene.fitted_camera_height_m;
    const calibrationNote = !scene.calibration ? "not set" : heightM ? `camera ${heightM} m up` : "not usable";
    panel.replaceChildren(
      html("h2", {}, "Add"),
      html("div", { class: "buttons" }, addButtons),
      html("h2", {}, "Change"),
      html(
        "ul",
        {},
        shapeRows,
        buildRow("Calibration", calibrationNote, FORMS.calibration),
        buildRow("Whole-view alerts", "", FORMS.alerts),
      ),
    );
  }

  /** Edit the table `id` of the newest scene. A shape without `id` is new. */
  #openForm(form, id) {
    const { scene, camera } = this.#state;
    const shape = id && scene[form.table][id];
    if (id && !shape) return this.setEditing(true);
    // Another operator may have changed a mask's kind since the list was shown.
    form = FORMS[shape?.kind] ?? form;
    const saved = form.single ? (scene[form.table] ?? {}) : shape ? { ...shape, label: shape.label || id } : {};
    const points = form.corners && structuredClone(saved.points ?? []);
    const arrow = structuredClone((saved.alerts ?? saved).direction ?? []);
    const revision = scene.revisions[id ? `${form.table}/${id}` : form.table];
    const draft = { ...form, camera, id, points, arrow, isDrawingArrow: false, revision };
    const readTable = (element) => {
      if (points && points.length < form.corners[0]) {
        const missingCount = form.corners[0] - points.length;
        throw new Error(`Click ${missingCount} more ${missingCount > 1 ? "points" : "point"} on the picture.`);
      }
      return { ...form.readTable(new FormData(element), { saved, arrow, frameSize: this.#state.status?.frame_size }), points };
    };
    const saveTable = (event) => {
      event.preventDefault();
      this.#submitDraft(draft, "PUT", () => readTable(event.target));
    };
    const deleteTable = () =>
      confirm(`Delete ${saved.label ?? "the calibration"}?`) && this.#submitDraft(draft, "DELETE", () => undefined);
    const undoPoint = () => {
      points.pop();
      this.#redraw();
    };
    const actions = [
      html("button", { class: "primary" }, "Save"),
      buildButton("Cancel", () => this.setEditing(true)),
      points && buildButton("Undo point", undoPoint),
      saved.points && buildButton("Delete", deleteTable, { class: "danger" }),
    ];
    const showGrid = (grid) => {
      draft.grid = grid;
      this.#redraw();
    };
    const acceptEstimate = (calibration) => this.#submitDraft(draft, "PUT", () => calibration);
    panel.replaceChildren(
      html("h2", {}, form.title),
      form.table === "calibration" ? buildEstimatePanel(camera, showGrid, acceptEstimate) : "",
      html("p", { class: "hint" }, form.hint),
      html(
        "form",
        { onsubmit: saveTable },
        form.buildFields(saved, scene.fitted_camera_height_m != null),
        html("p", { class: "error", role: "alert" }),
        html("div", { class: "buttons conflict" }),
        html("div", { class: "buttons" }, actions),
      ),
    );
    this.#state.draft = draft;
    this.#initialDraft = this.#serializeDraft();
    this.#showArrowControls();
    this.#redraw();
  }

  /** While an arrow is being drawn, clicks on the image set its two ends instead of corners. */
  #showArrowControls() {
    const { draft } = this.#state;
    const resetArrow = (isDrawingArrow) => {
      draft.arrow.length = 0;
      draft.isDrawingArrow = isDrawingArrow;
      this.#showArrowControls();
      this.#redraw();
      if (isDrawingArrow) layer.scrollIntoView({ block: "nearest" });
    };
    const container = panel.querySelector(".direction");
    if (!container) return;
    const hasArrow = draft.isDrawingArrow || draft.arrow.length > 0;
    panel.querySelector("[name=counterflow]").disabled = !hasArrow;
    container.replaceChildren(
      hasArrow ? buildButton("Remove direction", () => resetArrow(false)) : buildButton("Draw direction", () => resetArrow(true)),
      draft.isDrawingArrow ? html("p", { class: "hint" }, "Click where people come from, then where they go.") : "",
    );
  }

  async #submitDraft(draft, method, buildBody) {
    const state = this.#state;
    const [errorText, conflictActions] = [".error", ".conflict"].map((selector) => panel.querySelector(selector));
    const cameraPath = `api/cameras/${draft.camera}`;
    conflictActions.replaceChildren();
    try {
      const body = buildBody();
      // The id is kept, so a retry after a lost response replaces the shape that it created.
      if (!draft.single) draft.id ??= generateId(body.label, draft.table.slice(0, -1));
      const tablePath = draft.single ? draft.table : `${draft.table}/${draft.id}`;
      const headers = draft.revision ? { "If-Match": `"${draft.revision}"` } : {};
      const scene = await requestJson(`${cameraPath}/${tablePath}`, method, body, headers).catch(async (error) => {
        if (error.status !== PRECONDITION_FAILED) throw error;
        const current = await requestJson(cameraPath);
        const loadCurrent = () => {
          state.scene = current;
          this.#openForm(draft, draft.id);
        };
        const overwriteCurrent = () => {
          draft.revision = current.revisions[tablePath] ?? "none";
          this.#submitDraft(draft, method, buildBody);
        };
        conflictActions.append(buildButton("Load their version", loadCurrent), buildButton("Overwrite", overwriteCurrent));
        throw new Error("Not saved: someone else has changed or deleted this since you opened it.");
      });
      if (state.camera === draft.camera) state.scene = scene;
      if (state.draft === draft) this.setEditing(true);
    } catch (error) {
      errorText.textContent = describeError(error);
    }
  }

  #isNear(event, [x, y], radiusPx) {
    const box = layer.getBoundingClientRect();
    return Math.hypot(box.x + x * box.width - event.clientX, box.y + y * box.height - event.clientY) < radiusPx;
  }

  /** Snap to other zones' corners and to the frame's edges, so that zones can tile it exactly. */
  #getSnappedPoint(event) {
    const { scene, draft } = this.#state;
    const otherZones = Object.entries(scene.zones).filter(([id]) => draft.table === "zones" && id !== draft.id);
    const corner = otherZones.flatMap(([, zone]) => zone.points).find((p) => this.#isNear(event, p, SNAP_PX));
    const box = layer.getBoundingClientRect();
    const normalizeOffset = (offsetPx, sizePx) =>
      offsetPx < SNAP_PX ? 0 : offsetPx > sizePx - SNAP_PX ? 1 : Number((offsetPx / sizePx).toFixed(4));
    return corner ?? [normalizeOffset(event.clientX - box.x, box.width), normalizeOffset(event.clientY - box.y, box.height)];
  }

  #handlePointerDown(event) {
    const { draft } = this.#state;
    if (draft?.isDrawingArrow) {
      draft.isDrawingArrow = draft.arrow.push(this.#getSnappedPoint(event)) < 2;
      this.#showArrowControls();
      return this.#redraw();
    }
    const { points, corners } = draft ?? {};
    if (!points) return;
    this.#draggedIndex = points.findIndex((point) => this.#isNear(event, point, GRAB_PX));
    if (this.#draggedIndex < 0 && points.length < corners[1]) {
      this.#draggedIndex = points.push(this.#getSnappedPoint(event)) - 1;
    }
    layer.setPointerCapture(event.pointerId);
    this.#redraw();
  }

  #handlePointerMove(event) {
    if (this.#draggedIndex < 0 || !this.#state.draft) return;
    this.#state.draft.points[this.#draggedIndex] = this.#getSnappedPoint(event);
    this.#redraw();
  }
}
