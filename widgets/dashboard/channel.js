// Sending to a kernel that is busy running a cell: see jupyter/channel.py.
//
// The messages are written out here because JupyterLab's own support for subshells waits for the
// kernel's description of itself, which a page that was loaded in mid-run does not get.

import { whenKernelEnds } from "../shared/kernel.js";

const SUBSHELL_MS = 1500;
const subshells = (globalThis[Symbol.for("nbtensor.subshells")] ??= new WeakMap());

function newId() {
  return [...crypto.getRandomValues(new Uint32Array(4))].map((n) => n.toString(16)).join("");
}

function kernelMessage(kernel, channel, type, content, subshell) {
  const header = {
    date: new Date().toISOString(),
    msg_id: newId(),
    msg_type: type,
    session: kernel.clientId,
    username: kernel.username,
    version: "5.5",
    ...(subshell && { subshell_id: subshell }),
  };
  return { channel, header, parent_header: {}, metadata: {}, content, buffers: [] };
}

/** One subshell serves all the widgets of a kernel, until that restarts. */
function subshellOf(kernel) {
  if (!subshells.has(kernel)) {
    const request = kernelMessage(kernel, "control", "create_subshell_request", {});
    const reply = kernel.sendControlMessage(request, true).done;
    subshells.set(kernel, reply.then(({ content }) => content.subshell_id));
    whenKernelEnds(kernel, () => subshells.delete(kernel));
  }
  return subshells.get(kernel);
}

/** Resolves to a function that sends one message on a subshell, or to nothing if there is none. */
async function openOnSubshell(model) {
  const { name, target, subshell: known } = model.get("route");
  const kernel = model.widget_manager?.kernel;
  const subshell = target && kernel?.sendControlMessage && (known ?? (await subshellOf(kernel)));
  if (!subshell) return;
  const comm_id = newId();
  const post = (type, content) => {
    const message = kernelMessage(kernel, "shell", type, { comm_id, ...content }, subshell);
    if (!kernel.isDisposed) kernel.sendShellMessage(message, false, true);
  };
  post("comm_open", { target_name: target, data: { name } });
  return (data) => post("comm_msg", { data });
}

/**
 * Resolves to a function that sends one message: at once if it can, or else when the cell ends.
 *
 * Voilà drops the request for a subshell, so we do not wait long. If one comes after all, it takes
 * over, and we say hello again, as the first hello may be waiting behind the cell.
 */
function connect(model) {
  return new Promise((resolve) => {
    let post = (data) => {
      try {
        model.send(data);
      } catch {
        // The widget has been closed, so nobody is listening.
      }
    };
    let waited = false;
    const ready = () => {
      waited = true;
      resolve((data) => post(data));
    };
    setTimeout(ready, SUBSHELL_MS);
    openOnSubshell(model)
      .then((found) => {
        post = found ?? post;
        if (found && waited) post({ do: "hello" });
      })
      .catch((error) => console.warn("nbtensor: the controls must wait for the cell to end.", error))
      .finally(ready);
  });
}

export { connect };
