// Keeping a dashboard in the notebook, when the kernel's own updates no longer reach it.

const LOOK_MS = 700;

function codeCells(model) {
  return [...(model.widget_manager?.context?.model?.cells ?? [])].filter((cell) => cell.outputs);
}

/** The cell that holds the model's picture, and the picture's place among its outputs. */
function findOutput(model) {
  for (const cell of codeCells(model)) {
    for (let index = 0; index < cell.outputs.length; index++) {
      const html = String(cell.outputs.get(index).data["text/html"]);
      if (html.includes(model.get("host"))) return { cell, index };
    }
  }
}

function outputOf(data) {
  return { output_type: "display_data", data, metadata: {} };
}

/** Keep the cell's output up to date, so that it is there and gets saved. */
function rescueOutput(model) {
  const { cell: id, data, add } = model.get("rescue");
  if (!data) return;
  const found = findOutput(model);
  if (found) found.cell.outputs.set(found.index, outputOf(data));
  else if (add) codeCells(model).find((cell) => cell.id === id)?.outputs.add(outputOf(data));
}

/** Put the output back in its cell or, if that has been deleted, in the last one. */
function keeperInNotebook(model, send) {
  let home = model.get("cell");
  let inCell = true; // and not inside an Output widget, where the notebook does not know of it
  return {
    noteShown: () => (inCell = Boolean(findOutput(model))),
    isMissing() {
      const found = findOutput(model);
      home = found?.cell.id ?? home;
      return inCell && !found && codeCells(model).length > 0;
    },
    putBack() {
      const cells = codeCells(model);
      const cell = cells.find(({ id }) => id === home) ?? cells.at(-1);
      const empty = { "text/html": `<div class="${model.get("host")}"></div>` };
      cell.outputs.add(outputOf(model.get("rescue").data ?? empty));
      send({ do: "moved", value: cell.id });
    },
  };
}

/** Where a widget cannot reach the notebook: put the picture in the nearest element that is left. */
function keeperInPage(model, send) {
  let around = [];
  return {
    noteShown(host) {
      around = [];
      for (let node = host.parentElement; node; node = node.parentElement) around.push(node);
    },
    isMissing: () => around.length > 0 && !document.querySelector(`.${model.get("host")}`),
    putBack() {
      const host = Object.assign(document.createElement("div"), { className: model.get("host") });
      around.find((node) => node.isConnected && node.checkVisibility()).append(host);
      send({ do: "moved", value: "" });
    },
  };
}

/**
 * While a run goes on in the background, put its output back if it is cleared.
 * Call `noteShown(host)` whenever the picture appears.
 */
function keepOutput(model, send) {
  const keeper = (model.widget_manager?.context?.model ? keeperInNotebook : keeperInPage)(model, send);
  let wasMissing = false;
  const look = () => {
    if (!model.get("lasting")) return clearInterval(timer);
    const missing = keeper.isMissing();
    if (missing && wasMissing) keeper.putBack();
    wasMissing = missing; // a cell that is being moved is gone for a moment
  };
  const timer = setInterval(look, LOOK_MS);
  return { noteShown: keeper.noteShown, stop: () => clearInterval(timer) };
}

export { keepOutput, rescueOutput };
