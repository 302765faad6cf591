// Finding the static pictures that a widget takes over. One observer serves all widgets: each has
// its own copy of this module, so they meet under a global symbol.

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
 * Take over the model's `host` pictures for as long as its kernel lives: a widget outlives its kernel
 * and its notebook's tab, but then has nobody left to ask. `mount(model, host)` returns its undoing.
 */
function takeOverWhileAlive(model, mount) {
  if (!model.get("host")) return;
  const mounted = [];
  const release = takeOver(model.get("host"), (host) => mounted.push(mount(model, host)));
  const kernel = model.widget_manager?.kernel;
  const check = (_, now) => ["restarting", "autorestarting", "dead"].includes(now) && stop();
  const stop = () => {
    kernel?.statusChanged?.disconnect(check);
    kernel?.disposed?.disconnect(stop);
    release();
    mounted.splice(0).forEach((unmount) => unmount());
  };
  kernel?.statusChanged?.connect(check);
  kernel?.disposed?.connect(stop);
  return stop;
}

export { takeOver, takeOverWhileAlive };
