// Finding the static pictures that a widget takes over. One observer serves all widgets: each has
// its own copy of this module, so they meet under a global symbol.

import { whenKernelEnds } from "./kernel.js";

const watch = (globalThis[Symbol.for("nbtensor.takeover")] ??= { scans: new Set() });
watch.observer ??= new MutationObserver(() => watch.scans.forEach((scan) => scan()));

/**
 * Call `mount(host)` once for each element of class `className`, now and as they appear.
 * Returns the function that stops this.
 */
function takeOver(className, mount) {
  const hosts = document.getElementsByClassName(className);
  const seen = new WeakSet();
  const scan = () => {
    for (const host of [...hosts]) {
      if (seen.has(host)) continue;
      seen.add(host);
      mount(host);
    }
  };
  watch.scans.add(scan);
  watch.observer.observe(document.body, { childList: true, subtree: true });
  scan();
  return () => {
    watch.scans.delete(scan);
    if (watch.scans.size === 0) watch.observer.disconnect();
  };
}

/**
 * Take over the model's `host` pictures for as long as its kernel lives.
 * `mount(model, host)` returns its undoing.
 */
function takeOverWhileAlive(model, mount) {
  if (!model.get("host")) return;
  const mounted = [];
  const release = takeOver(model.get("host"), (host) => mounted.push(mount(model, host)));
  const stop = () => {
    stopWaiting();
    release();
    mounted.splice(0).forEach((unmount) => unmount());
  };
  const stopWaiting = whenKernelEnds(model.widget_manager?.kernel, stop);
  return stop;
}

export { takeOver, takeOverWhileAlive };
