// A widget that is itself a cell's output goes back to being a picture: see `retire` in widgets.py.

/** Call `mount`, which returns its undoing, and undo it once the model has a `still` picture. */
function renderUntilRetired(model, el, mount) {
  let unmount = model.get("still") ? null : mount();
  const stop = () => {
    model.off("change:still", showStill);
    unmount?.();
    unmount = null;
  };
  const showStill = () => {
    stop();
    el.innerHTML = model.get("still");
  };
  if (unmount) model.on("change:still", showStill);
  else showStill();
  return stop;
}

export { renderUntilRetired };
