// A dashboard's element, with its controls and its pointer.

import { listenToControls, syncControls } from "./controls.js";
import { morph } from "../shared/morph.js";
import { listenToPointer } from "./pointer.js";

/** Its `draw` shows the HTML that `read()` gives, and lets `amend(element)` change that. */
function createView(read, send, amend = () => {}) {
  const view = document.createElement("div");
  const frame = view.appendChild(document.createElement("div"));
  view.className = "nbt-live";
  listenToControls(view, send);
  const followPointer = listenToPointer(view, send);
  view.draw = () => {
    morph(frame, read());
    amend(frame);
    syncControls(view);
    followPointer();
  };
  view.draw();
  return view;
}

export { createView };
