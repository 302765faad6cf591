// The picture of a graph, which can be panned and zoomed.

import { morph } from "../shared/morph.js";

// Pixels; a taller picture is panned. A step must be in sight together with its explanation.
const TALLEST = { browsing: 1400, stepping: 560 };
const LEGIBLE = 0.72; // the first view is never scaled down further than this
const INSET = 6;
const ZOOMS = [0.1, 4];

class Canvas {
  /** `onClick` is given the data of what was clicked. */
  constructor(element, onClick) {
    this.element = element;
    this.size = [1, 1];
    this.view = { x: 0, y: 0, scale: 1 };
    this.moved = false; // by the user, who then keeps that view when the window changes
    this.picture = element.querySelector(".nbt-picture");
    this.resizes = new ResizeObserver(() => {
      if (element.clientWidth !== this.width && !this.moved) this.settle();
    });
    this.resizes.observe(element);
    element.addEventListener("pointerdown", (event) => this.press(event, onClick));
    element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  dispose() {
    this.resizes.disconnect();
  }

  show(graphics, size, { refit, stepping }) {
    this.size = size;
    this.tallest = stepping ? TALLEST.stepping : TALLEST.browsing;
    morph(this.picture, svgOf(graphics, size));
    if (refit) this.settle();
  }

  /** Take the height that the picture needs, and show it as wide as fits while still legible. */
  settle() {
    this.width = this.element.clientWidth;
    if (!this.width) return;
    const scale = Math.max(LEGIBLE, Math.min(1, (this.width - 2 * INSET) / this.size[0]));
    this.element.style.minHeight = `${Math.min(this.tallest, Math.ceil(this.size[1] * scale))}px`;
    this.centre(scale);
  }

  /** Show all of the picture, however small that makes it. */
  fit() {
    const { clientWidth, clientHeight } = this.element;
    this.centre(Math.min(1, (clientWidth - 2 * INSET) / this.size[0], clientHeight / this.size[1]));
  }

  centre(scale) {
    const { clientWidth, clientHeight } = this.element;
    const margin = (room, length) => Math.max(0, Math.round((room - length * scale) / 2));
    this.moved = false;
    this.move(margin(clientWidth, this.size[0]), margin(clientHeight, this.size[1]), scale);
  }

  zoom(factor, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2) {
    const { view } = this;
    const scale = Math.min(ZOOMS[1], Math.max(ZOOMS[0], view.scale * factor));
    const ratio = scale / view.scale;
    this.moved = true;
    this.move(x - (x - view.x) * ratio, y - (y - view.y) * ratio, scale);
  }

  /** Pan just far enough to bring the element that `selector` finds into sight. */
  reveal(selector) {
    const box = this.picture.querySelector(selector)?.getBoundingClientRect();
    if (!box) return;
    const frame = this.element.getBoundingClientRect();
    const shift = (start, end, from, to) =>
      start < from ? from - start + 60 : end > to ? to - end - 60 : 0;
    const dx = shift(box.left, box.right, frame.left, frame.right);
    const dy = shift(box.top, box.bottom, frame.top, frame.bottom);
    this.move(this.view.x + dx, this.view.y + dy, this.view.scale);
  }

  /** The picture as it is now, as the text of a file. */
  file() {
    const svg = this.picture.firstChild.cloneNode(true);
    svg.querySelectorAll("rect").forEach((target) => target.remove());
    svg.setAttribute("style", "background:#fff;color:#1F2328;font-family:Menlo,Consolas,monospace");
    return new XMLSerializer().serializeToString(svg);
  }

  move(x, y, scale) {
    this.view = { x, y, scale };
    this.picture.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  press(down, onClick) {
    if (down.button !== 0 || down.target.closest("button")) return;
    const { element, view } = this;
    const listening = new AbortController();
    let dragged = false;
    const drag = (event) => {
      const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY];
      dragged ||= Math.hypot(dx, dy) > 4;
      if (!dragged) return;
      this.moved = true;
      this.move(view.x + dx, view.y + dy, view.scale);
    };
    const release = (event) => {
      listening.abort();
      if (!dragged && event.type === "pointerup") onClick(down.target.dataset);
    };
    element.setPointerCapture(down.pointerId);
    element.addEventListener("pointermove", drag, { signal: listening.signal });
    for (const type of ["pointerup", "pointercancel"]) {
      element.addEventListener(type, release, { signal: listening.signal });
    }
  }

  // A plain wheel is left to scroll the notebook. A pinch arrives as a wheel with Ctrl.
  wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, top } = this.element.getBoundingClientRect();
    const factor = Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 120);
    this.zoom(factor, event.clientX - left, event.clientY - top);
  }
}

function svgOf(graphics, [width, height]) {
  const size = `width="${width}" height="${height}" viewBox="0 0 ${width} ${height}"`;
  return `<svg ${size} fill="none">${graphics.join("")}</svg>`;
}

export { Canvas, svgOf };
