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

/** The switches were drawn as they first stood. */
function showSwitches(frame, { log, smoothing, zoom }) {
  const control = (name) => frame.querySelector(`[data-do="${name}"]`);
  if (!zoom) control("zoom").remove();
  if (log !== null) [control("log").ariaPressed, control("log").dataset.value] = [log, !log];
  if (smoothing === null) return;
  control("smoothing").defaultValue = smoothing;
  const legend = [...frame.querySelectorAll(".nbt-loss span")];
  const key = legend.findLast(({ textContent }) => /^(training|smoothed)$/.test(textContent));
  if (key) key.textContent = smoothing ? "smoothed" : "training";
}

function createFileView({ texts, frames, sliders, curves }) {
  const byStep = new Map(frames);
  const chosen = { replay: null, zoom: null, log: null, smoothing: null }; // null is as first drawn
  let records = null;
  const read = () => byStep.get(chosen.replay).map((number) => texts[number]).join("");
  const amend = (frame) => {
    showSwitches(frame, chosen);
    const smoothing = Number(frame.querySelector('[data-do="smoothing"]').defaultValue);
    for (const chart of frame.querySelectorAll("[data-scale]")) {
      const log = chart.closest(".nbt-loss") ? chosen.log : null;
      if (!chosen.zoom && log === null && chosen.smoothing === null) continue;
      records ??= unpackCurves(curves);
      drawZoomed(chart, records, { ...chosen, smoothing, log: log ?? chart.dataset.scale === "log" });
    }
  };
  const view = createView(read, answer, amend);
  function answer({ do: name, value }) {
    if (name === "touch") return;
    if (name === "zoom") {
      const first = value && Math.floor(Math.min(...value));
      chosen.zoom = value && [first, Math.max(Math.ceil(Math.max(...value)), first + 2)];
    } else if (name in sliders) chosen.replay = sliders[name][value] ?? null;
    else chosen[name] = value;
    view.draw();
  }
  return view;
}

const [host, archive] = await openArchive();
host.replaceChildren(createFileView(archive));
