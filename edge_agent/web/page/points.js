// An image with points that can be added, moved and removed, with undo and zoom.

import { svg } from "./dom.js";

const POINT_RADIUS_PX = 4.5;
const HIT_RADIUS_PX = 8;
const DRAG_PX = 4;
const MAX_ZOOM = 12;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class PointEditor {
  #element; #onChange; #layer = svg("g"); #size = [1, 1];
  #view = { x: 0, y: 0, zoom: 1 };
  #points = []; #undoStack = []; #redoStack = []; #press = null;

  constructor(element, onChange) {
    this.#element = element;
    this.#onChange = onChange;
    element.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    element.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    element.addEventListener("pointerup", (event) => this.#handlePointerUp(event));
    element.addEventListener("pointercancel", () => (this.#press = null));
    // A double click acts as one click. Only mouse events have the click count.
    element.addEventListener("mousedown", (event) => this.#press && (this.#press.isRepeated = event.detail > 1));
    element.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY / 400), this.#toImagePosition(event));
    }, { passive: false });
    new ResizeObserver(() => this.#drawPoints()).observe(element);
  }

  /** The points, as fractions of the image's width and height. */
  get points() { return this.#points.map((point) => point.map((v, axis) => +(v / this.#size[axis]).toFixed(5))); }
  get edited() { return this.#undoStack.length > 0; }

  showImage(image, points) {
    const [width, height] = (this.#size = [image.naturalWidth, image.naturalHeight]);
    this.#points = points.map(([x, y]) => [x * width, y * height]);
    this.#undoStack = [];
    this.#redoStack = [];
    this.#press = null;
    this.#element.style.aspectRatio = width / height;
    this.#element.replaceChildren(svg("image", { href: image.src, width, height }), this.#layer);
    this.zoom(0);
  }

  undo() { this.#restoreState(this.#undoStack, this.#redoStack); }
  redo() { this.#restoreState(this.#redoStack, this.#undoStack); }
  clear() { this.#commitPoints([]); }

  /** Zoom by a factor around a point of the image; 0 shows all of it. */
  zoom(factor, around = null) {
    const { x, y, zoom } = this.#view;
    const [cx, cy] = around ?? [x + this.#size[0] / zoom / 2, y + this.#size[1] / zoom / 2];
    const next = clamp(zoom * factor, 1, MAX_ZOOM);
    this.#setViewport(cx - ((cx - x) * zoom) / next, cy - ((cy - y) * zoom) / next, next);
  }

  #setViewport(x, y, zoom) {
    const [width, height] = this.#size.map((side) => side / zoom);
    this.#view = { x: clamp(x, 0, this.#size[0] - width), y: clamp(y, 0, this.#size[1] - height), zoom };
    this.#element.setAttribute("viewBox", [this.#view.x, this.#view.y, width, height].join(" "));
    this.#drawPoints();
  }

  #restoreState(from, to) {
    if (!from.length) return;
    to.push(this.#points);
    this.#points = from.pop();
    this.#drawPoints();
  }

  #commitPoints(points) {
    this.#redoStack = [points];
    this.redo();
  }

  get #scale() { return this.#element.getScreenCTM()?.a || 1; }

  #toImagePosition({ clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(this.#element.getScreenCTM().inverse());
    return [x, y];
  }

  #clampToImage(point) { return point.map((value, axis) => clamp(value, 0, this.#size[axis])); }

  #handlePointerDown(event) {
    if (event.button || !event.isPrimary) return;
    this.#element.setPointerCapture(event.pointerId);
    const position = this.#toImagePosition(event);
    const distances = this.#points.map(([x, y]) => Math.hypot(x - position[0], y - position[1]) * this.#scale);
    const nearest = Math.min(...distances);
    const hitRadius = event.pointerType === "touch" ? 2 * HIT_RADIUS_PX : HIT_RADIUS_PX;
    const index = nearest <= hitRadius ? distances.indexOf(nearest) : -1;
    this.#press = { position, index, screen: [event.clientX, event.clientY], dragged: false };
  }

  #handlePointerMove(event) {
    const press = this.#press;
    if (!press || !event.isPrimary) return;
    if (!press.dragged) {
      if (Math.hypot(event.clientX - press.screen[0], event.clientY - press.screen[1]) < DRAG_PX) return;
      press.dragged = true;
      if (press.index >= 0) this.#commitPoints([...this.#points]);
    }
    const position = this.#toImagePosition(event);
    const { x, y, zoom } = this.#view;
    if (press.index >= 0) this.#points[press.index] = this.#clampToImage(position);
    if (press.index >= 0) this.#drawPoints();
    else this.#setViewport(x + press.position[0] - position[0], y + press.position[1] - position[1], zoom);
  }

  #handlePointerUp(event) {
    const press = this.#press;
    if (!press || !event.isPrimary) return;
    this.#press = null;
    if (press.dragged || press.isRepeated) return;
    if (press.index >= 0) this.#commitPoints(this.#points.filter((_, index) => index !== press.index));
    else if (`${this.#clampToImage(press.position)}` === `${press.position}`) this.#commitPoints([...this.#points, press.position]);
  }

  #drawPoints() {
    const r = POINT_RADIUS_PX / this.#scale;
    this.#layer.replaceChildren(...this.#points.map(([cx, cy]) => svg("circle", { cx, cy, r })));
    this.#onChange();
  }
}
