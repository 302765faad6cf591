// The array inspector. The kernel keeps the array and sends the tiles that are looked at.
//
// State: `metadata` describes the array (display/inspector/page.py), `names` are its axes' names,
// `host` is the class of the static picture to take over, and `picture` is that of a placed widget.

import { InspectorView } from "./view.js";
import { hearEvenIfLate } from "../shared/late.js";
import { renderUntilRetired } from "../shared/retire.js";
import { takeOverWhileAlive } from "../shared/takeover.js";

/** Put an inspector in `parent`. What is there stays in sight until the kernel has answered. */
function mountInspector(model, parent) {
  if (!model.get("metadata").shape) return () => {};
  const still = [...parent.children];
  const view = new InspectorView(model, () => still.forEach((node) => node.remove()));
  parent.append(view.root);
  return () => {
    view.dispose();
    parent.replaceChildren(...still);
  };
}

// This runs even though the widget is never displayed.
function initialize({ model }) {
  hearEvenIfLate(model);
  return takeOverWhileAlive(model, mountInspector);
}

function render({ model, el }) {
  el.classList.add("nbt-inspector-widget");
  el.innerHTML = model.get("picture");
  return renderUntilRetired(model, el, () => mountInspector(model, el));
}

export default { initialize, render };
