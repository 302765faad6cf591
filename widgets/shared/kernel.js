// A widget outlives its kernel and its notebook's tab, but then has nobody left to ask.

/** Call `react` once, when the kernel restarts or goes. Returns the function that cancels this. */
function whenKernelEnds(kernel, react) {
  const cancel = () => {
    kernel?.statusChanged?.disconnect(check);
    kernel?.disposed?.disconnect(check);
  };
  const check = () => {
    if (!kernel.isDisposed && !/restarting|dead/.test(kernel.status)) return;
    cancel();
    react();
  };
  kernel?.statusChanged?.connect(check);
  kernel?.disposed?.connect(check);
  return cancel;
}

export { whenKernelEnds };
