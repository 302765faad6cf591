// The dashboard in a saved HTML file. Its frames were drawn by display/dashboard/archive.py.

import { bytesOf, openArchive } from "../shared/archive.js";
import { createView } from "./view.js";
import { drawZoomed } from "./zoom.js";

/** Each curve's steps and values, by name. The steps come as the gaps between them. */
function unpackCurves(curves) {
  const floats = (text) => new Float64Array(bytesOf(text).buffer);
  const unpack = ([name, gaps, values]) => {
    let step = 0;
    return [name, { steps: floats(gaps).map((gap) => (step += gap)), values: floats(values) }];
  };
  return new Map(curves.map(unpack));
}

function createFileView({ texts, frames, sliders, curves }) {
  const byStep = new Map(frames);
  let records = null;
  let replay = null; // the step, unless it is the latest
  let zoom = null;
  const read = () => byStep.get(replay).map((number) => texts[number]).join("");
  const amend = (frame) => {
    if (!zoom) return frame.querySelector('[data-do="zoom"]').remove();
    records ??= unpackCurves(curves);
    for (const chart of frame.querySelectorAll("[data-scale]")) drawZoomed(chart, records, zoom, replay);
  };
  const view = createView(read, answer, amend);
  function answer({ do: name, value }) {
    if (name === "zoom") {
      const first = value && Math.floor(Math.min(...value));
      zoom = value && [first, Math.max(Math.ceil(Math.max(...value)), first + 2)];
    } else replay = sliders[name][value] ?? null;
    view.draw();
  }
  return view;
}

const [host, archive] = await openArchive();
host.replaceChildren(createFileView(archive));
