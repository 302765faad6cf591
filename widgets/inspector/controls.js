// The inspector's elements, and what the mouse and the keyboard do to them.

import { focusedNear } from "../shared/focus.js";
import { isForControl, keepKeys } from "../shared/keys.js";

function keyHint({ shape }) {
  const slices = ["[ ] slide", "{ } choose the axis to slide"].slice(0, Math.max(0, shape.length - 2));
  return ["Arrows move", "+ − zoom", "0 all", "Enter digits", ...slices, "Esc leaves"].join(" · ");
}

function element(tag, className, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), { className }, properties);
  node.append(...children);
  return node;
}

/** Everything that has both a button and a key: [label, key, description, action, isOn]. */
function commandsOf(view) {
  const { places, bad, image, shape } = view.metadata;
  const keys = { min: "l", max: "h", "largest difference": "d" };
  const zooms = [
    ["−", "-", "Zoom out", () => view.zoom(0.5)],
    ["+", "+", "Zoom in", () => view.zoom(2)],
    ["all", "0", "Show the whole slice", () => view.zoom(0)],
    ["digits", "Enter", "Zoom in to the digits", () => view.jump(view.index)],
  ];
  const jumps = Object.entries(places).map(([name, index]) => [
    name,
    keys[name],
    `Jump to the ${name}`,
    () => view.jump(index),
  ]);
  if (bad) jumps.unshift(["NaN, inf", "n", "Jump to the next NaN or infinity", () => view.nextBad()]);
  const toggle = (name) => [() => view.toggle(name), () => view[name]];
  const options = [];
  if (shape.length > 1) {
    options.push(["transpose", "t", "Swap the two axes", () => view.transpose()]);
    options.push(["extremes", "e", "Colour each block by its extreme, not its mean", ...toggle("extremes")]);
  }
  if (image) options.push(["picture", "p", "Draw as a picture", ...toggle("asPicture")]);
  options.push(["refresh", "r", "Read the array again", () => view.tiles.ask({ ask: "refresh" })]);
  return [zooms, jumps, options];
}

/** Fill `view.root`. Returns the elements that change, and `sync`, which updates the controls. */
function buildControls(view) {
  const { metadata } = view;
  const syncs = [];
  const button = (label, description, action, isOn) => {
    const node = element("button", "", { type: "button", title: description, onclick: action }, label);
    node.ariaLabel = description.replace(/ \(.*\)$/, "");
    if (isOn) syncs.push(() => (node.ariaPressed = String(isOn())));
    return node;
  };
  const commands = commandsOf(view);
  const groups = commands.map((group) =>
    group.map(([label, key, text, ...rest]) => button(label, `${text} (${key})`, ...rest)),
  );
  const toolbar = element("div", "nbt-tools");
  toolbar.append(...groups.map((buttons) => element("span", "nbt-group", {}, ...buttons)));

  const axes = element("div", "nbt-axes");
  metadata.shape.forEach((size, axis) => axes.append(axisControls(view, axis, size, button, syncs)));

  const surface = element("div", "nbt-panes", { tabIndex: 0, role: "application" });
  surface.ariaLabel = `Array inspector. ${keyHint(metadata)}`;
  const panes = metadata.panes.map(({ title }) => {
    const canvas = element("canvas", "");
    const legend = element("div", "nbt-legend");
    const caption = title ? [element("div", "nbt-caption", {}, title)] : [];
    surface.append(element("div", "nbt-pane", {}, ...caption, canvas, legend));
    followPointer(view, canvas, surface);
    return { canvas, legend };
  });
  const facts = metadata.facts ? [element("div", "nbt-facts", { innerHTML: metadata.facts })] : [];
  const readout = element("span", "nbt-readout", { role: "status" });
  const note = element("span", "nbt-note");
  view.root.innerHTML = metadata.header;
  view.root.append(
    element(
      "div",
      "nbt-body",
      {},
      ...(metadata.remark ? [element("div", "", {}, metadata.remark)] : []),
      toolbar,
      element("div", "nbt-middle", {}, surface, ...facts),
      element("div", "nbt-status", {}, readout, note),
      axes,
      element("div", "nbt-note", {}, keyHint(metadata)),
    ),
  );
  keepKeys(view.root);
  view.root.onkeydown = (event) => pressKey(view, commands.flat(), event);
  return { surface, panes, readout, note, sync: () => syncs.forEach((sync) => sync()) };
}

function axisControls(view, axis, size, button, syncs) {
  const name = element("input", "nbt-name", { type: "text", placeholder: `axis ${axis}` });
  name.ariaLabel = `Name of axis ${axis}`;
  name.oninput = () => view.rename(axis, name.value.trim());
  const limits = { min: 0, max: size - 1, step: 1 };
  const slider = element("input", "", { type: "range", ...limits });
  const number = element("input", "nbt-index", { type: "number", ...limits });
  slider.ariaLabel = `Slide axis ${axis}`;
  number.ariaLabel = `Index on axis ${axis}`;
  for (const input of [slider, number]) {
    input.oninput = () => input.value !== "" && view.moveTo(axis, Math.round(input.valueAsNumber));
  }
  number.onblur = () => view.redraw();
  const sides = ["down", "across"].map((side) =>
    button(side, `Axis ${axis} runs ${side}`, () => view.chooseAxis(side, axis), () => view[side] === axis),
  );
  const total = element("span", "nbt-note nbt-size", {}, `of ${size}`);
  const row = element("div", "nbt-axis", {}, name, element("span", "nbt-group", {}, ...sides));
  row.append(slider, number, total);
  syncs.push(() => {
    slider.value = view.index[axis];
    if (focusedNear(number) !== number) number.value = view.index[axis];
    if (focusedNear(name) !== name) name.value = view.model.get("names")[axis] ?? "";
    row.classList.toggle("nbt-sliding", view.sliding === axis);
  });
  return row;
}

function pressKey(view, commands, event) {
  if (isForControl(event) || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Enter" && event.shiftKey) return; // which runs the cell
  const far = event.shiftKey ? 10 : 1;
  const actions = {
    ...Object.fromEntries(commands.map(([, key, , action]) => [key, action])),
    "=": () => view.zoom(2),
    ArrowUp: () => view.step(-far, 0),
    ArrowDown: () => view.step(far, 0),
    ArrowLeft: () => view.step(0, -far),
    ArrowRight: () => view.step(0, far),
    "[": () => view.slide(-1),
    "]": () => view.slide(1),
    PageUp: () => view.slide(-far),
    PageDown: () => view.slide(far),
    "{": () => view.chooseSliding(-1),
    "}": () => view.chooseSliding(1),
    Escape: () => (view.root.closest(".jp-Cell") ?? document.body).focus(),
  };
  if (!Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  event.stopPropagation();
  actions[event.key]();
}

function followPointer(view, canvas, surface) {
  const point = (event) => {
    const box = canvas.getBoundingClientRect();
    return [event.clientX - box.x - view.margin.left, event.clientY - box.y - view.margin.top];
  };
  let drag = null;
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    drag = { last: point(event), length: 0 };
  };
  canvas.onmousedown = (event) => {
    event.preventDefault(); // or the notebook takes the focus for its cell
    surface.focus({ preventScroll: true });
  };
  canvas.onpointermove = (event) => {
    const [x, y] = point(event);
    if (drag) {
      const [dx, dy] = [drag.last[0] - x, drag.last[1] - y];
      drag = { last: [x, y], length: drag.length + Math.hypot(dx, dy) };
      view.viewport.pan(dx, dy);
    }
    view.point([x, y]);
  };
  canvas.onpointerup = (event) => {
    if (drag?.length < 4) view.select(point(event));
    drag = null;
  };
  canvas.onpointercancel = () => (drag = null);
  canvas.onpointerleave = () => view.point(null);
  canvas.ondblclick = (event) => view.zoom(event.shiftKey ? 0.25 : 4, view.pointer ?? point(event));
  canvas.onwheel = (event) => {
    // Until the inspector is clicked, the wheel scrolls the notebook past it.
    if (!event.ctrlKey && focusedNear(surface) !== surface) return;
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    // A wheel event rounds its position to a pixel, which from afar is many cells.
    view.zoom(2 ** (-Math.max(-200, Math.min(200, pixels)) / 200), view.pointer ?? point(event));
  };
}

export { buildControls, element };
