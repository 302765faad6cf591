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

export { takeOver };
