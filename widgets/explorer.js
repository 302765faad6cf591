// The graph explorer. The kernel lays out and paints; display/graph/explorer.py answers.
//
// State: `opening` is the first view, and `host` is the class of the static picture to take over.

import { ExplorerView } from "./explorer-view.js";
import { takeOverWhileAlive } from "./takeover.js";

/** Put an explorer in `parent`. Returns the function that puts back what was there. */
function mountExplorer(model, parent) {
  const prefix = Math.random().toString(36).slice(2); // every view hears every reply
  const waiting = new Map();
  let count = 0;
  const ask = (question) =>
    new Promise((resolve) => {
      const id = `${prefix}-${count++}`;
      waiting.set(id, resolve);
      model.send({ ...question, id });
    });
  const hear = (reply) => {
    waiting.get(reply.id)?.(reply);
    waiting.delete(reply.id);
  };
  model.on("msg:custom", hear);
  const still = [...parent.children];
  const view = new ExplorerView(model.get("opening"), ask, { live: true });
  parent.replaceChildren(view.root);
  return () => {
    model.off("msg:custom", hear);
    view.dispose();
    parent.replaceChildren(...still);
  };
}

// This runs even though the widget is never displayed.
function initialize({ model }) {
  return takeOverWhileAlive(model, mountExplorer);
}

function render({ model, el }) {
  el.classList.add("nbt-explorer-widget");
  return mountExplorer(model, el);
}

export default { initialize, render };
