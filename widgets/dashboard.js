// The live training dashboard. The kernel draws each frame; this shows it without a flicker.
//
// State: `frame` is { html, final }, and `host` is the class of the static picture to take over.

import { morph } from "./morph.js";
import { takeOver } from "./takeover.js";

function createView(model) {
  const view = document.createElement("div");
  view.className = "nbt-live";
  morph(view, model.get("frame").html);
  return view;
}

// This runs even though the widget is never displayed.
function initialize({ model }) {
  if (!model.get("host")) return;
  const views = new Set(); // a notebook may be open in several panes
  const release = takeOver(model.get("host"), (host) => {
    // Each refresh of the static picture brings a new host. The view that it displaced moves in.
    const view = [...views].find((view) => !view.isConnected) ?? createView(model);
    views.add(view);
    host.replaceChildren(view);
  });
  const draw = () => {
    const { html, final } = model.get("frame");
    for (const view of views) morph(view, html);
    if (final) stop();
  };
  const stop = () => {
    model.off("change:frame", draw);
    release();
    views.clear();
  };
  model.on("change:frame", draw);
  draw();
  return stop;
}

function render({ model, el }) {
  const view = createView(model);
  const draw = () => morph(view, model.get("frame").html);
  el.classList.add("nbt-dashboard-widget");
  el.append(view);
  model.on("change:frame", draw);
  return () => model.off("change:frame", draw);
}

export default { initialize, render };
