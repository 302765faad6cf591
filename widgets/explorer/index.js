// The graph explorer. The kernel lays out and paints; display/explorer/explorer.py answers.
//
// State: `opening` is the first view, and `host` is the class of the static picture to take over.

import { Requester } from "../shared/requests.js";
import { ExplorerView } from "./view.js";
import { hearEvenIfLate } from "../shared/late.js";
import { renderUntilRetired } from "../shared/retire.js";
import { takeOverWhileAlive } from "../shared/takeover.js";

/** Put an explorer in `parent`. Returns the function that puts back what was there. */
function mountExplorer(model, parent) {
  const requester = new Requester(model);
  const ask = (question) => requester.ask(question);
  const still = [...parent.children];
  const view = new ExplorerView(model.get("opening"), ask, { live: true });
  parent.replaceChildren(view.root);
  return () => {
    requester.dispose();
    view.dispose();
    parent.replaceChildren(...still);
  };
}

// This runs even though the widget is never displayed.
function initialize({ model }) {
  hearEvenIfLate(model);
  return takeOverWhileAlive(model, mountExplorer);
}

function render({ model, el }) {
  el.classList.add("nbt-explorer-widget");
  return renderUntilRetired(model, el, () => mountExplorer(model, el));
}

export default { initialize, render };
