// A model, layer by layer. The kernel draws the panes (display/explorer/model/view.py), and whatever
// has `data-set` says how a click on it changes the state.

import { morph } from "../shared/morph.js";

const LAYER_TOOLS = `
<input type="search" data-field="search" placeholder="Find a layer  /" aria-label="Find a layer">
<span class="nbt-layer-controls"></span>
<label>Sample <input type="number" data-field="sample" min="0" aria-label="Sample"></label>
<input type="search" data-field="wanted" placeholder="Find an output" aria-label="Find an output">
<span class="nbt-layer-message" role="status"></span>`;

const LAYER_KEYS = { ArrowUp: "up", ArrowDown: "down", ArrowRight: "in", ArrowLeft: "out" };

/** Which cell of a `data-grid` of [rows, columns] was clicked, counting row by row. */
function cellOf(target, { clientX, clientY }) {
  if (!target.dataset.grid) return {};
  const [rows, columns] = JSON.parse(target.dataset.grid);
  const { left, top, width, height } = target.getBoundingClientRect();
  const at = (share, count) => Math.max(0, Math.min(Math.floor(share * count), count - 1));
  return { position: at((clientY - top) / height, rows) * columns + at((clientX - left) / width, columns) };
}

class LayersView {
  /** Fills the `.nbt-layers` and `.nbt-layer-tools` of `root`. */
  constructor(root, opening, ask) {
    Object.assign(this, { root, ask, queue: [] });
    this.panes = root.querySelector(".nbt-layers");
    this.tools = root.querySelector(".nbt-layer-tools");
    this.panes.innerHTML = opening.frame;
    this.tools.innerHTML = LAYER_TOOLS;
    for (const element of [this.panes, this.tools]) {
      element.addEventListener("click", (event) => {
        const target = event.target.closest("[data-set]");
        if (target) this.change({ ...JSON.parse(target.dataset.set), ...cellOf(target, event) });
      });
    }
    this.tools.addEventListener("input", ({ target: { dataset, value } }) => {
      if (dataset.field === "search") this.change({ search: value, key: "find" }, "search");
      else if (dataset.field === "wanted") this.change({ wanted: value }, "wanted");
      else if (value) this.change({ sample: Math.trunc(Number(value)) }, "sample");
    });
    this.draw(opening);
  }

  field(name) {
    return this.tools.querySelector(`[data-field="${name}"]`);
  }

  /** Whether the key was one of this view's. */
  key({ key, target }) {
    const search = this.field("search");
    if (key === "Escape") {
      search.value = "";
      this.root.focus({ preventScroll: true });
      this.change({ search: "" });
    } else if (target === search && ["Enter", "ArrowUp", "ArrowDown"].includes(key)) {
      this.change({ key: LAYER_KEYS[key] ?? "next" });
    } else if (target.matches("input")) return false;
    else if (key === "/") search.select(), search.focus();
    else if (LAYER_KEYS[key]) this.change({ key: LAYER_KEYS[key] });
    else return false;
    return true;
  }

  /** Of several changes in a row of one `kind`, such as typed letters, only the last is asked. */
  async change(changes, kind) {
    if (kind && this.queue.at(-1)?.kind === kind) this.queue.pop();
    this.queue.push({ changes, kind });
    if (this.panes.ariaBusy === "true") return;
    this.panes.ariaBusy = "true";
    const message = this.tools.querySelector(".nbt-layer-message");
    while (this.queue.length) {
      const next = this.queue.shift().changes;
      const page = "selected" in next || "key" in next ? { page: 0 } : {};
      const timer = setTimeout(() => (message.textContent = "Waiting for the kernel…"), 700);
      const reply = await this.ask({ layers: { ...this.state, ...page, ...next } });
      clearTimeout(timer);
      message.textContent = reply.error ?? "";
      if (!reply.error) this.draw(reply);
    }
    this.panes.ariaBusy = "false";
  }

  draw({ state, panes, controls, batch, scores }) {
    const moved = state.selected !== this.state?.selected;
    this.state = state;
    morph(this.tools.querySelector(".nbt-layer-controls"), controls);
    const sample = this.field("sample");
    sample.parentElement.hidden = batch < 2;
    sample.max = batch - 1;
    if (!this.queue.length && sample.value !== String(state.sample)) sample.value = state.sample;
    this.field("wanted").hidden = !scores;
    for (const [name, html] of Object.entries(panes)) {
      const pane = this.panes.querySelector(`.nbt-pane-${name}`);
      morph(pane, html);
      if (moved) requestAnimationFrame(() => this.reveal(pane));
    }
  }

  /** Scroll the pane, and never the notebook, just far enough to show what is selected. */
  reveal(pane) {
    const box = [...pane.querySelectorAll(".nbt-current")].at(-1)?.getBoundingClientRect();
    if (!box) return;
    const { top, bottom } = pane.getBoundingClientRect();
    if (box.top < top) pane.scrollTop -= top - box.top + 70;
    else if (box.bottom > bottom) pane.scrollTop += box.bottom - bottom + 40;
  }
}

export { LayersView };
