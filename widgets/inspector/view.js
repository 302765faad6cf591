// One inspector on the page: where it is looking, and the drawing of that.

import { buildControls, element } from "./controls.js";
import { EMPTY, TileCache } from "./tiles.js";
import { focusedNear } from "../shared/focus.js";
import { numberText } from "./numbers.js";
import { paintPane, gridDepth, labelLength } from "./paint.js";
import { Viewport, clamp } from "./viewport.js";

class InspectorView {
  /** `onReady` is called once, when there is first something to show. */
  constructor(model, onReady) {
    this.model = model;
    this.onReady = onReady;
    this.metadata = model.get("metadata");
    this.redraw = () => (this.frame ??= requestAnimationFrame(() => this.draw()));
    this.tiles = new TileCache(model, this.redraw);
    // The cursor, and with it the slice. A comparison opens on a slice where the arrays differ.
    const { shape, axes, places } = this.metadata;
    const differing = places["largest difference"];
    this.index = shape.map((_, axis) => (differing && !axes.includes(axis) ? differing[axis] : 0));
    this.extremes = false;
    this.asPicture = Boolean(this.metadata.image);
    this.pointer = null;
    this.root = element("div", "nbt-inspector nbt-unready mathjax_ignore tex2jax_ignore");
    // A canvas does not follow the theme by itself. JupyterLab hides the page for one frame of it.
    this.themes = new MutationObserver(() => requestAnimationFrame(this.redraw));
    this.themes.observe(document.body, { attributeFilter: ["data-jp-theme-name", "class"] });
    this.resizes = new ResizeObserver(this.redraw);
    this.resizes.observe(this.root);
    this.parts = buildControls(this);
    this.setAxes(...this.metadata.axes);
    this.reread = () => {
      if (!model.get("metadata").shape) return;
      const hadFocus = this.root.contains(focusedNear(this.root));
      this.metadata = model.get("metadata");
      this.tiles.forget();
      this.exact = this.gridsKey = null;
      this.parts = buildControls(this);
      if (hadFocus) this.parts.surface.focus({ preventScroll: true });
      this.draw();
    };
    model.on("change:metadata", this.reread);
    model.on("change:names", this.redraw);
  }

  dispose() {
    cancelAnimationFrame(this.frame);
    this.resizes.disconnect();
    this.themes.disconnect();
    this.tiles.dispose();
    this.model.off("change:metadata", this.reread);
    this.model.off("change:names", this.redraw);
  }

  // Axes

  setAxes(down, across) {
    const { shape, panes } = this.metadata;
    [this.down, this.across] = [down, across];
    const widest = panes.some(({ kind }) => kind === "c") ? 120 : 64;
    const rows = down === null ? null : shape[down];
    this.viewport = new Viewport(rows, shape[across], widest, panes.length > 1 ? 288 : 384);
    this.labels = [down, across].map((axis) => this.metadata.labels?.[axis]);
    const letters = rows === null ? 7 : labelLength(this.labels[0], rows);
    this.margin = { top: 16, left: 10 + 6 * letters };
    if (!this.others.includes(this.sliding)) this.sliding = this.others[0];
    this.grids = this.gridsKey = null;
    this.redraw();
  }

  /** The axes that can be slid through. */
  get others() {
    const isOther = (size, axis) => size > 1 && axis !== this.down && axis !== this.across;
    return this.metadata.shape.flatMap((size, axis) => (isOther(size, axis) ? [axis] : []));
  }

  /** Choosing the axis that already runs down lets go of it, which leaves a line. */
  chooseAxis(side, axis) {
    const { down, across } = this;
    if (side === "across") this.setAxes(axis === down ? across : down, axis);
    else if (axis === down) this.setAxes(null, across);
    else if (axis !== across) this.setAxes(axis, across);
    else if (this.metadata.shape.length > 1) this.setAxes(axis, down ?? (axis === 0 ? 1 : 0));
  }

  transpose() {
    if (this.down !== null) this.setAxes(this.across, this.down);
  }

  chooseSliding(by) {
    const { others } = this;
    this.sliding = others.at((others.indexOf(this.sliding) + by) % others.length);
    this.redraw();
  }

  rename(axis, name) {
    this.model.set("names", this.model.get("names").with(axis, name));
    this.model.save_changes();
  }

  // Moving

  /** The [row, column] of an index in the slice. */
  cellOf(index) {
    return [this.down === null ? 0 : index[this.down], index[this.across]];
  }

  indexOf([row, column]) {
    return this.index.map((i, axis) => (axis === this.across ? column : axis === this.down ? row : i));
  }

  moveTo(axis, i) {
    this.index = this.index.with(axis, clamp(i, 0, this.metadata.shape[axis] - 1));
    if (this.others.includes(axis)) this.sliding = axis;
    else this.showCursor();
    this.redraw();
  }

  showCursor() {
    this.hasCursor = true;
    this.pointer = null;
    this.viewport.reveal(...this.cellOf(this.index));
  }

  step(down, across) {
    const [tall, wide] = this.viewport.block;
    if (down && this.down !== null) this.moveTo(this.down, this.index[this.down] + down * tall);
    if (across) this.moveTo(this.across, this.index[this.across] + across * wide);
  }

  slide(by) {
    if (this.sliding !== undefined) this.moveTo(this.sliding, this.index[this.sliding] + by);
  }

  select(point) {
    const cell = this.viewport.cellAt(...point);
    if (cell) [this.index, this.hasCursor] = [this.indexOf(cell), true];
    this.redraw();
  }

  point(point) {
    this.pointer = point;
    this.redraw();
  }

  /** Zoom about a point; without one, about the cursor if it is in sight, or else the middle. */
  zoom(factor, point) {
    const { viewport } = this;
    const [row, column] = this.cellOf(this.index);
    const [x, y] = [viewport.x(column + 0.5), viewport.y(row + 0.5)];
    const visible = this.hasCursor && x >= 0 && y >= 0 && x <= viewport.width && y <= viewport.height;
    const right = Math.min(viewport.width, viewport.x(viewport.columns));
    viewport.zoom(factor, ...(point ?? (visible ? [x, y] : [right / 2, viewport.height / 2])));
    this.redraw();
  }

  jump(index) {
    this.index = [...index];
    this.viewport.zoom(Infinity, 0, 0);
    this.viewport.centre(...this.cellOf(index));
    this.showCursor();
    this.redraw();
  }

  async nextBad() {
    const last = this.metadata.shape.map((size) => size - 1); // the search wraps round from there
    const reply = await this.tiles.ask({ ask: "bad", index: this.hasCursor ? this.index : last });
    if (reply?.index) this.jump(reply.index);
  }

  toggle(name) {
    this[name] = !this[name];
    this.redraw();
  }

  // Drawing

  /** Black and white, if the slice is to be drawn as a picture. */
  get picture() {
    const { image, axes } = this.metadata;
    const isUpright = axes.includes(this.down) && axes.includes(this.across);
    return image && this.asPicture && isUpright && !this.viewport.showsDigits ? image.scale : null;
  }

  /** Fetch what is in sight. Until all of it has come, the last grids stay, so nothing flickers. */
  loadGrids() {
    const { down, across, viewport, picture, metadata } = this;
    const { area } = viewport;
    const isSingle = area.block.every((side) => side === 1);
    const extremes = !isSingle && (this.extremes || viewport.isLine);
    const index = this.indexOf([0, 0]);
    const channel = picture ? metadata.image.channel : null;
    const indices = channel === null ? [index] : [0, 1, 2].map((c) => index.with(channel, c));
    const key = JSON.stringify([area, indices, extremes, picture]);
    if (key === this.gridsKey) return true;
    const grids = metadata.panes.map((_, pane) =>
      indices.map((index) => this.tiles.grid({ pane, down, across, index, extremes }, area, metadata.side)),
    );
    if (grids.flat().includes(null)) return false;
    // Means are far smaller than the values, so they get a scale of their own. A and b share theirs.
    const firsts = grids.map(([grid]) => grid);
    const depthOf = (pane) => gridDepth(pane < 2 ? firsts.slice(0, 2) : [firsts[2]]);
    this.depths = metadata.panes.map(({ depth }, pane) => (isSingle || extremes ? depth : depthOf(pane)));
    [this.grids, this.gridsKey, this.gridsPicture] = [grids, key, picture];
    return true;
  }

  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    const { viewport, margin, parts, metadata } = this;
    const width = parts.panes[0].canvas.clientWidth;
    if (!width) return; // out of sight; the resize that brings it back redraws
    viewport.resize(width - margin.left);
    viewport.smallestBlock = this.picture ? 1.5 : 2.5;
    const isLoaded = this.loadGrids();
    const hover = this.pointer && viewport.cellAt(...this.pointer);
    const isInSlice = (index) => this.indexOf(this.cellOf(index)).every((i, axis) => i === index[axis]);
    const places = Object.entries(metadata.places).filter(([, index]) => isInSlice(index));
    const marks = places.map(([word, index]) => [word, this.cellOf(index)]);
    parts.panes.forEach(({ canvas, legend }, pane) => {
      const scene = {
        viewport,
        margin,
        hover,
        labels: this.labels,
        facts: metadata.panes[pane],
        grids: this.grids?.[pane],
        depth: this.depths?.[pane],
        picture: this.gridsPicture,
        marks: pane === metadata.panes.length - 1 && metadata.panes[pane].kind !== "b" ? marks : [],
        cursor: this.hasCursor && this.cellOf(this.index),
      };
      paintPane(canvas, scene);
      this.writeLegend(legend, scene);
    });
    const isRead = this.writeReadout(hover ? this.indexOf(hover) : this.index);
    parts.note.textContent = this.tiles.error ?? this.explanation(isLoaded);
    parts.sync();
    this.root.ariaBusy = String(!(isLoaded && isRead) && !this.tiles.error);
    this.root.classList.toggle("nbt-stale", !isLoaded);
    if (isLoaded && this.root.classList.contains("nbt-unready")) {
      this.root.classList.remove("nbt-unready");
      this.onReady();
    }
  }

  writeLegend(legend, { viewport, margin, depth, picture, facts }) {
    legend.style.marginLeft = `${margin.left}px`;
    if (viewport.isLine || depth === undefined) return legend.replaceChildren();
    const signs = (facts.range[0] < 0 ? "n" : "") + (facts.range[1] > 0 ? "p" : "") || "p";
    const ends = picture ?? [signs.includes("n") ? -depth : 0, signs.includes("p") ? depth : 0];
    const bar = element("span", `nbt-scale nbt-scale-${picture ? "light" : signs}`);
    legend.replaceChildren(numberText(ends[0]), bar, numberText(ends[1]));
  }

  /** The index and its values: at once from the tiles, then in full from the kernel. */
  writeReadout(index) {
    const names = this.model.get("names");
    const key = index.join();
    if (this.exact?.key !== key && !this.isAsking && !this.tiles.error) {
      this.isAsking = true;
      this.tiles.ask({ ask: "values", index }).then((reply) => {
        [this.isAsking, this.exact] = [false, reply && { key, texts: reply.texts }];
        this.redraw();
      });
    }
    const isExact = this.exact?.key === key;
    const labelled = index.map((i, axis) => this.metadata.labels?.[axis]?.[i] ?? i);
    const place = labelled.map((i, axis) => (names[axis] ? `${names[axis]} ${i}` : i)).join(", ");
    const values = this.metadata.panes.map(({ title }, pane) => {
      const text = isExact ? this.exact.texts[pane] : this.roughText(pane, this.cellOf(index));
      return element("span", "", {}, title ? ` ${title} = ` : " = ", element("b", "", {}, text));
    });
    const { readout } = this.parts;
    const fresh = element("span", "", {}, `[${place}]`, ...values);
    if (readout.textContent !== fresh.textContent) readout.replaceChildren(...fresh.childNodes);
    return isExact;
  }

  roughText(pane, [row, column]) {
    const [grid, colour] = this.grids?.[pane] ?? [];
    const isSingle = grid?.block.every((side) => side === 1);
    if (!isSingle || colour || grid.imag || this.root.classList.contains("nbt-stale")) return "…";
    const [y, x] = [row - grid.top, column - grid.left];
    if (y < 0 || x < 0 || y >= grid.rows || x >= grid.columns) return "…";
    const i = y * grid.columns + x;
    return grid.flags[i] === EMPTY ? "masked" : numberText(grid.values[i]);
  }

  explanation(isLoaded) {
    if (!isLoaded) return "Waiting for the kernel…";
    const [[{ block, sampled }]] = this.grids;
    const values = sampled ? "values, from a sample" : "values";
    const sizes = this.metadata.panes[0].kind === "c" ? "Drawn by size, |z|. " : "";
    if (block.every((side) => side === 1)) return sizes;
    const [tall, wide] = block.map((side) => side.toLocaleString("en"));
    if (this.viewport.isLine) return `${sizes}The band spans each run of ${wide} ${values}.`;
    return `${sizes}Each point is the ${this.extremes ? "extreme" : "mean"} of ${tall} × ${wide} ${values}.`;
  }
}

export { InspectorView };
