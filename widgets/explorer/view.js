// The explorer's controls. All HTML and SVG in a reply was escaped by the Python that wrote it.

import { Canvas, svgOf } from "./canvas.js";
import { isForControl, keepKeys } from "../shared/keys.js";
import { LayersView } from "./layers.js";
import { morph } from "../shared/morph.js";

const MOST_MARKS = 24; // a longer pass has a plain bar
const PATIENCE = 700; // milliseconds before it says that it is waiting

const icon = (d) => `<svg width="10" height="10" viewBox="0 0 10 10"><path d="${d}"/></svg>`;
const PLAY = `${icon("M1 0l8 5l-8 5z")}Play`;
const PAUSE = `${icon("M1 0h3v10H1zM6 0h3v10H6z")}Pause`;

const TEMPLATE = `
<div class="nbt-header"></div>
<div class="nbt-toolbar">
  <span class="nbt-modes" role="group" aria-label="Mode">
    <button data-do="layers" hidden>Layers</button>
    <button data-mode="overview">Overview</button>
    <button data-mode="forward">Forward</button>
    <button data-mode="backward">Backward</button>
  </span>
  <span class="nbt-layer-tools"></span>
  <span class="nbt-stepping">
    <button data-do="back" title="Left arrow">${icon("M0 0h2v10H0zM10 0L3 5l7 5z")}Back</button>
    <button data-do="step" title="Right arrow">${icon("M0 0l7 5l-7 5zM8 0h2v10H8z")}Step</button>
    <button data-do="play" title="Space"></button>
    <span class="nbt-progress"><span></span><input type="range" min="0" aria-label="Step"></span>
    <span class="nbt-count" aria-live="polite"></span>
  </span>
  <span class="nbt-browsing">
    <button data-action="open all">Unfold all</button>
    <button data-action="close all">Fold all</button>
    <input type="search" placeholder="Find a node" aria-label="Find a node">
    <select aria-label="Colour by">
      <option value="">Colour by…</option>
      <option value="gradient">Gradient size</option>
      <option value="memory">Memory</option>
      <option value="time">Time</option>
    </select>
  </span>
  <span class="nbt-last">
    <button data-do="fit">Fit</button>
    <button data-do="save">Save SVG</button>
  </span>
</div>
<div class="nbt-findings"></div>
<div class="nbt-layers"></div>
<div class="nbt-main">
  <div class="nbt-left">
    <div class="nbt-canvas">
      <div class="nbt-picture"></div>
      <span class="nbt-message" role="status"></span>
      <span class="nbt-zoom">
        <button data-do="out" aria-label="Zoom out">−</button>
        <button data-do="in" aria-label="Zoom in">+</button>
      </span>
    </div>
    <div class="nbt-legend"></div>
  </div>
  <aside class="nbt-side"></aside>
</div>
<div class="nbt-strip">
  <div class="nbt-plot">
    <div class="nbt-curve"></div>
    <input type="range" min="0" aria-label="Step of the loop">
    <select aria-label="Loop"></select>
  </div>
  <div class="nbt-facts"></div>
</div>
<div class="nbt-details" hidden><button data-do="shut" aria-label="Close">×</button><div></div></div>`;

class ExplorerView {
  /** `ask(question)` resolves to a reply. Unless `live`, only the first folding has answers. */
  constructor(opening, ask, { live }) {
    Object.assign(this, { ask, live, name: opening.name, selected: null, queue: [], nth: 0 });
    const root = (this.root = document.createElement("div"));
    root.className = "nbt-explorer mathjax_ignore tex2jax_ignore";
    root.tabIndex = 0;
    root.innerHTML = TEMPLATE;
    this.$(".nbt-header").innerHTML = opening.header;
    this.$(".nbt-findings").innerHTML = opening.findings;
    if (live) {
      const button = '<button data-action="fault">Go to it</button>';
      this.$(".nbt-fault > div")?.insertAdjacentHTML("beforeend", button);
    }
    if (opening.layers) this.layers = new LayersView(root, opening.layers, ask);
    this.$('[data-do="layers"]').hidden = !this.layers;
    keepKeys(root);
    for (const button of root.querySelectorAll(".nbt-browsing button")) {
      button.hidden = !(live && opening.folds);
    }
    this.canvas = new Canvas(this.$(".nbt-canvas"), (data) => this.clickPicture(data));
    this.listen();
    this.play(false);
    if (!this.layers) return void this.draw(opening.reply);
    this.reply = opening.reply; // only a state, from which to ask for the first picture
    this.show("layers");
  }

  show(mode) {
    this.root.dataset.showing = mode;
    for (const button of this.root.querySelectorAll(".nbt-modes button")) {
      button.ariaPressed = String((button.dataset.mode ?? "layers") === mode);
    }
  }

  $(selector) {
    return this.root.querySelector(selector);
  }

  dispose() {
    this.play(false);
    this.canvas.dispose();
  }

  listen() {
    const on = (selector, type, act) =>
      this.$(selector).addEventListener(type, (event) => act(event.target.value, event));
    this.root.addEventListener("click", ({ target, detail }) => {
      // What was clicked may vanish with the next reply, and would take the keyboard with it.
      if (detail && !target.closest("input, select, label")) this.root.focus({ preventScroll: true });
      const data = target.closest("button")?.dataset ?? {};
      if (data.mode || data.action) this.play(false);
      if (data.mode && this.root.dataset.showing === "layers") this.show(data.mode); // for the keys
      if (data.mode) this.change(() => ({ mode: data.mode, step: 0 }));
      if (data.action) this.change(() => ({ action: [data.action, null] }));
      if (data.do) this.act(data.do);
    });
    this.root.addEventListener("keydown", (event) => this.key(event));
    on(".nbt-progress input", "input", (n) => this.change(() => ({ step: Number(n) }), "drag"));
    on(".nbt-plot input", "input", (n) => this.change(() => ({ action: ["seek", +n] }), "drag"));
    on(".nbt-plot select", "change", (n) => this.change(() => ({ loop: Number(n) })));
    on(".nbt-browsing select", "change", (colour) => this.change(() => ({ colour })));
    on(".nbt-browsing input", "input", (text) => this.find(text, 0));
    on(".nbt-browsing input", "keydown", (text, event) => {
      if (event.key !== "Enter" || event.ctrlKey || event.metaKey || event.altKey) return;
      event.stopPropagation(); // or Shift+Enter would run the cell
      this.find(text, this.nth + (event.shiftKey ? -1 : 1));
    });
  }

  act(name) {
    const step = (by) => {
      this.play(false);
      this.change((state) =>
        state.mode === "overview" ? { mode: "forward", step: 0 } : { step: by(state.step) },
      );
    };
    const acts = {
      step: () => step((n) => n + 1),
      back: () => step((n) => n - 1),
      first: () => step(() => 0),
      last: () => step(() => this.reply.steps),
      play: () => this.reply.steps > 0 && this.play(!this.playing),
      in: () => this.canvas.zoom(1.25),
      out: () => this.canvas.zoom(0.8),
      fit: () => this.canvas.fit(),
      shut: () => this.select(null),
      save: () => this.save(),
      layers: () => (this.play(false), this.show("layers")),
    };
    acts[name]();
  }

  key(event) {
    const byLayers = this.root.dataset.showing === "layers";
    if (byLayers && !(event.ctrlKey || event.metaKey || event.altKey) && this.layers.key(event)) {
      event.preventDefault();
      return event.stopPropagation();
    }
    const keys = { ArrowRight: "step", ArrowLeft: "back", Home: "first", End: "last", " ": "play" };
    const views = { "+": "in", "=": "in", "-": "out", 0: "fit", Escape: this.selected !== null && "shut" };
    const name = byLayers ? null : { ...keys, ...views, l: this.layers && "layers" }[event.key];
    const mode = { o: "overview", f: "forward", b: "backward" }[event.key];
    if (isForControl(event) || event.ctrlKey || event.metaKey || event.altKey || !(name || mode)) return;
    event.preventDefault();
    event.stopPropagation();
    if (name) this.act(name);
    else this.$(`[data-mode="${mode}"]`).click();
  }

  /**
   * Ask for the view that `alter(state)` describes, once the earlier questions are answered.
   * Of several in a row of one `kind`, such as those of a drag, only the last is asked.
   */
  async change(alter, kind) {
    if (kind && this.queue.at(-1)?.kind === kind) this.queue.pop();
    this.queue.push({ alter, kind });
    if (this.root.ariaBusy === "true") return;
    this.root.ariaBusy = "true";
    while (this.queue.length) {
      const { state } = this.reply;
      const reply = await this.patiently({ ...state, ...this.queue.shift().alter(state) });
      if (reply) this.draw(reply);
    }
    this.root.ariaBusy = "false";
  }

  async patiently(question) {
    const timer = setTimeout(() => this.say("Waiting for the kernel…"), PATIENCE);
    const reply = await this.ask(question);
    clearTimeout(timer);
    if (reply.error || this.$(".nbt-message").textContent.endsWith("…")) this.say(reply.error);
    return reply.error ? null : reply;
  }

  say(text) {
    this.$(".nbt-message").textContent = text ?? "";
  }

  draw(reply) {
    const before = this.reply?.svg && this.reply.state;
    const { state, steps, strip, found } = (this.reply = reply);
    this.show(state.mode);
    this.$(".nbt-browsing select").value = state.colour;
    morph(this.$(".nbt-side"), reply.side);
    morph(this.$(".nbt-legend"), reply.legend);
    const refolded = String(before?.open) !== String(state.open);
    const resized = (before?.mode === "overview") !== (state.mode === "overview");
    this.canvas.show(reply.svg, reply.size, {
      refit: refolded || resized || !before,
      stepping: state.mode !== "overview",
    });
    this.canvas.reveal('[data-state="now"]');
    this.drawProgress(state.step, steps);
    this.drawStrip(strip, state.loop);
    this.say(found && (found[1] ? `${found[0]} of ${found[1]}` : "No match"));
    this.select(reply.selected ?? this.selected);
    if (reply.selected !== undefined) this.canvas.reveal(".nbt-selected");
    if (this.playing) this.play(state.step < steps);
  }

  drawProgress(step, steps) {
    const mark = (i) => `<i class="${i + 1 === step ? "nbt-now" : i < step ? "nbt-done" : ""}"></i>`;
    const marks =
      steps <= MOST_MARKS
        ? Array.from({ length: steps }, (_, i) => mark(i)).join("")
        : `<i class="nbt-done" style="flex:${step}"></i><i style="flex:${steps - step}"></i>`;
    morph(this.$(".nbt-progress span"), marks);
    this.slide(this.$(".nbt-progress input"), step, steps);
    const [n, all] = [step, steps].map((count) => count.toLocaleString("en"));
    morph(this.$(".nbt-count"), `step <b>${n}</b> of ${all}`);
  }

  drawStrip(strip, loop) {
    this.$(".nbt-strip").hidden = !strip;
    if (!strip) return;
    morph(this.$(".nbt-curve"), svgOf(strip.svg, strip.size));
    morph(this.$(".nbt-facts"), strip.facts);
    const slider = this.$(".nbt-plot input");
    const [left, width] = strip.track.map((length) => (100 * length) / strip.size[0]);
    Object.assign(slider.style, { left: `calc(${left}% - 8px)`, width: `calc(${width}% + 16px)` });
    slider.disabled = !strip.slides;
    this.slide(slider, strip.turn, strip.turns - 1);
    const tabs = this.$(".nbt-plot select");
    tabs.hidden = strip.tabs.length < 2;
    tabs.replaceChildren(...strip.tabs.map(([n, text]) => new Option(text, n, false, n === loop)));
  }

  slide(slider, value, most) {
    slider.max = most;
    if (!this.queue.length) slider.value = value; // or it would jump back under the pointer
  }

  play(on) {
    clearTimeout(this.timer);
    const starts = on && !this.playing;
    if (on !== this.playing) this.$('[data-do="play"]').innerHTML = on ? PAUSE : PLAY;
    this.playing = on;
    if (!on) return;
    const { steps } = this.reply;
    const next = () => this.change(({ step }) => ({ step: step < steps ? step + 1 : 0 }));
    this.timer = setTimeout(next, starts ? 0 : Math.max(30, Math.min(900, 15000 / steps)));
  }

  clickPicture({ open, close, part }) {
    this.root.focus({ preventScroll: true });
    const action = open ? ["open", Number(open)] : close ? ["close", Number(close)] : null;
    if (!action) this.select(part === undefined || +part === this.selected ? null : +part);
    else if (this.live) this.change(() => ({ action }));
    else this.say("Folding needs the notebook.");
  }

  /** Ring the box of a part, and show the card of what is in it now. */
  async select(part) {
    this.$(".nbt-selected")?.classList.remove("nbt-selected");
    const target = this.$(`[data-part="${part}"]`);
    const item = target ? Number(target.dataset.item) : -1;
    this.selected = target ? part : null;
    if (target) target.classList.add("nbt-selected");
    if (item === this.item) return;
    this.item = item;
    if (item < 0) this.$(".nbt-details").hidden = true;
    if (this.fetching) return; // which looks again when it is through
    this.fetching = true;
    for (let shown = -1; this.item >= 0 && shown !== this.item; ) {
      shown = this.item;
      const reply = await this.patiently({ card: shown });
      if (!reply || shown !== this.item) continue;
      morph(this.$(".nbt-details > div"), reply.html);
      this.$(".nbt-details").hidden = false;
    }
    this.fetching = false;
  }

  find(text, nth) {
    this.nth = nth;
    const wanted = text.trim().toLowerCase();
    if (wanted && this.live) return this.change(() => ({ action: ["find", [text, nth]] }), "find");
    const boxes = wanted ? [...this.root.querySelectorAll("[data-part]")] : [];
    const found = boxes.filter((box) => box.dataset.label.toLowerCase().includes(wanted));
    const box = found.at(nth % found.length);
    this.say(box ? `${found.indexOf(box) + 1} of ${found.length}` : wanted && "No match");
    this.select(box ? Number(box.dataset.part) : null);
    this.canvas.reveal(".nbt-selected");
  }

  save() {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([this.canvas.file()], { type: "image/svg+xml" }));
    link.download = `${this.name}.svg`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 10000);
  }
}

export { ExplorerView };
