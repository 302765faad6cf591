// The live dashboard, comparison and playground. The kernel draws each frame (jupyter/live_output.py);
// this shows it without a flicker, and tells the kernel what is done to it.

import { connect } from "./channel.js";
import { hearEvenIfLate } from "../shared/late.js";
import { whenKernelEnds } from "../shared/kernel.js";
import { keepOutput, rescueOutput } from "./output.js";
import { renderUntilRetired } from "../shared/retire.js";
import { takeOver } from "../shared/takeover.js";
import { createView } from "./view.js";

const PIECES = Array.from({ length: 9 }, (_, i) => `piece${i}`);
const UNSEEN_MS = 2000;
const MOST_REST_MS = 400;

function viewOf(model, send) {
  return createView(() => PIECES.map((name) => model.get(name)).join(""), send);
}

/** Say hello, which tells the kernel that it can be heard. Returns `send`, and how to stop. */
function greet(model) {
  let post = null;
  const connected = connect(model).then((found) => (post = found));
  const send = (message) => (post ? post(message) : connected.then(() => post(message)));
  const hello = () => send({ do: "hello" });
  const goodbye = () => send({ do: "goodbye" });
  hello();
  model.on("change:route", hello);
  addEventListener("pagehide", goodbye);
  // Closing the notebook's tab ends this session, just before its connection to the kernel.
  const closed = model.widget_manager?.context?.sessionContext?.disposed;
  closed?.connect(goodbye);
  const stop = () => {
    closed?.disconnect(goodbye);
    model.off("change:route", hello);
    removeEventListener("pagehide", goodbye);
  };
  return [send, stop];
}

/**
 * Call `draw` when pieces have changed. Returns the function that stops this.
 *
 * After a frame the browser rests for twice as long as it took to paint it. So a slow one skips
 * frames, and never falls behind the kernel.
 */
function onFrames(model, draw) {
  let wanted = false;
  let resting = false;
  const paint = () => {
    const began = performance.now();
    wanted = false;
    setTimeout(() => setTimeout(wake, Math.min(2 * (performance.now() - began), MOST_REST_MS)));
    draw();
  };
  const wake = () => {
    resting = wanted;
    if (wanted) requestAnimationFrame(paint);
  };
  const schedule = () => {
    wanted = true;
    if (!resting) wake();
  };
  for (const name of PIECES) model.on(`change:${name}`, schedule);
  return () => PIECES.forEach((name) => model.off(`change:${name}`, schedule));
}

// This runs even though the widget is never displayed.
function initialize({ model }) {
  hearEvenIfLate(model);
  if (!model.get("host")) return;
  const views = new Set(); // a notebook may be open in several panes
  const [send, stopGreeting] = greet(model);
  const rescue = () => rescueOutput(model);
  model.on("change:rescue", rescue);
  rescue();

  const keeper = keepOutput(model, send);

  let focused = null;
  const release = takeOver(model.get("host"), (host) => {
    // Each refresh of the static picture brings a new host. The view that it displaced moves in.
    const view = [...views].find((view) => !view.isConnected) ?? viewOf(model, send);
    if (!views.has(view)) view.addEventListener("focusin", ({ target }) => (focused = target));
    views.add(view);
    view.picture = host.querySelector(".nbt-live")?.picture ?? [...host.childNodes];
    host.replaceChildren(view);
    keeper.noteShown(host);
    if (document.activeElement === document.body) focused?.focus({ preventScroll: true });
  });

  // What trains only to be watched can stop once its output has been cleared.
  let seenAt = performance.now();
  let told = false;
  const stopDrawing = onFrames(model, () => {
    for (const view of views) view.draw();
    const unseen = ![...views].some((view) => view.isConnected);
    if (unseen && performance.now() - seenAt < UNSEEN_MS) return;
    seenAt = performance.now();
    if (unseen && views.size && !told) send({ do: "unseen" });
    told = unseen;
  });

  // With no kernel behind them the controls would be dead, so the static picture comes back.
  const stop = () => {
    for (const end of [stopGreeting, stopDrawing, release, keeper.stop, stopWaiting]) end();
    model.off("change:rescue", rescue);
    for (const view of views) view.replaceWith(...view.picture);
    views.clear();
  };
  const stopWaiting = whenKernelEnds(model.widget_manager?.kernel, stop);
  return stop;
}

function mountDashboard(model, el) {
  const [send, stopGreeting] = greet(model);
  const view = viewOf(model, send);
  const stopDrawing = onFrames(model, view.draw);
  el.append(view);
  const gone = () => send({ do: "gone" });
  send({ do: "shown" });
  addEventListener("pagehide", gone);
  // Here there is no static picture to go back to.
  const stopWaiting = whenKernelEnds(model.widget_manager?.kernel, () => {
    stopDrawing();
    view.querySelector(".nbt-left")?.remove();
    const bar = view.querySelector(".nbt-controls:has(button)");
    bar?.replaceChildren("The kernel has gone. This is how things last stood.");
  });
  return () => {
    removeEventListener("pagehide", gone);
    for (const end of [stopGreeting, stopDrawing, stopWaiting, gone]) end();
  };
}

function render({ model, el }) {
  el.classList.add("nbt-dashboard-widget");
  return renderUntilRetired(model, el, () => mountDashboard(model, el));
}

export default { initialize, render };
