// A chart that is zoomed, smoothed or rescaled in a saved file. There are too many of those to draw
// beforehand, so this follows display/dashboard/curves.py, and leaves the data that pointer.js reads.

import { make, written } from "./pointer.js";

const BUCKETS = 160;
const ACROSS = 1000; // the drawing's width, which is stretched to fit
const DIGIT = 6; // pixels
const [RULE, GREY, ALARM, REPLAYED] = ["#80808026", "#8080808c", "#dc2040", "#35a0dc"];

/** Rows of [step, mean, low, high, bad], one for each bucket that has a value. */
function gather({ steps, values }, [first, last]) {
  const width = Math.ceil((last - first) / BUCKETS);
  const lastBucket = Math.ceil((last - first) / width) - 1; // which also takes the very last step
  const buckets = [];
  steps.forEach((step, i) => {
    if (step < first || step > last) return;
    const empty = () => ({ steps: 0, count: 0, sum: 0, finite: 0, low: Infinity, high: -Infinity });
    const bucket = (buckets[width > 1 ? Math.min(Math.floor((step - first) / width), lastBucket) : step - first] ??= empty());
    bucket.steps += step;
    bucket.count += 1;
    if (!Number.isFinite(values[i])) return;
    bucket.sum += values[i];
    bucket.finite += 1;
    bucket.low = Math.min(bucket.low, values[i]);
    bucket.high = Math.max(bucket.high, values[i]);
  });
  return buckets.filter(Boolean).map(({ steps, count, sum, finite, low, high }) => {
    const figures = finite ? [sum / finite, low, high] : [NaN, NaN, NaN];
    return [steps / count, ...figures, Number(finite < count)];
  });
}

/** The rows, with their means under a bell curve: see `smoothed` in display/dashboard/series.py. */
function smoothed(rows, amount, isLog) {
  const spread = 0.06 * rows.length * amount ** 1.5;
  if (spread < 0.05) return rows;
  const [into, back] = isLog && !rows.some((row) => row[1] <= 0) ? [Math.log, Math.exp] : [Number, Number];
  return rows.map(([step, own], i) => {
    let [total, weights] = [0, 0];
    rows.forEach(([, mean], j) => {
      if (Number.isNaN(mean) || Math.abs(i - j) > Math.ceil(3 * spread)) return;
      const weight = Math.exp(-0.5 * ((i - j) / spread) ** 2);
      [total, weights] = [total + weight * into(mean), weights + weight];
    });
    return [step, Number.isNaN(own) ? NaN : back(total / weights)];
  });
}

/** From two to `most` round numbers. */
function roundValues(low, high, most, leastGap = 0) {
  const power = 10 ** Math.floor(Math.log10(Math.max((high - low) / most, leastGap)));
  const choices = [1, 2, 5, 10].map((times) => {
    const gap = times * power;
    const first = Math.ceil(low / gap);
    const length = Math.floor(high / gap) - first + 1;
    return Array.from({ length }, (_, i) => Number(((first + i) * gap).toPrecision(12)));
  });
  const values =
    choices.find(({ length }) => length >= 2 && length <= most) ??
    choices.findLast(({ length }) => length >= 2) ??
    choices[0];
  return values.filter((_, i) => i % Math.ceil(values.length / most) === 0);
}

/** Where a value falls, from 0 to 1, and the values to label. */
function valueAxis(rows, isLog, most) {
  const scale = isLog ? Math.log10 : (value) => value;
  const known = rows.flatMap((row) => row.slice(1, 4)).map(scale).filter(Number.isFinite);
  if (!known.length) return { share: () => 0, ticks: [] };
  const [least, greatest] = [Math.min(...known), Math.max(...known)];
  const margin = (greatest - least || Math.abs(least) || 1) / 20;
  const [low, high] = [least - margin, greatest + margin];
  let ticks = roundValues(low, high, most, Number(isLog)).map((at) => (isLog ? 10 ** at : at));
  if (isLog && ticks.length < 2) ticks = roundValues(10 ** low, 10 ** high, most);
  return { share: (value) => Math.max((scale(value) - low) / (high - low) || 0, 0), ticks };
}

function tickText(value, isShare) {
  const size = Math.abs(value);
  if (isShare) return `${Number((100 * value).toPrecision(10))}%`;
  const short = Number(value.toPrecision(10));
  const text = size && (size < 1e-3 || size >= 1e6) ? short.toExponential() : String(short);
  return text.replace("e+", "e").replaceAll("-", "−");
}

function svgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Draw `chart` afresh over the steps of `zoom`, or over all, from the `records` of its curves. */
function drawZoomed(chart, records, { zoom, replay, smoothing, log }) {
  const [start, end, inset, top, bottom] = chart.dataset.frame.split(" ").map(Number);
  const [first, last] = zoom ?? [start, end];
  const floor = top + bottom;
  const hasSteps = chart.offsetHeight > floor;
  const curves = JSON.parse(chart.dataset.curves).map(([label, colour, isShare]) => {
    return { label, colour, isShare, rows: gather(records.get(label), [first, last]) };
  });
  const isShare = curves.every((curve) => curve.isShare);
  const every = curves.flatMap(({ rows }) => rows);
  const isLog = log && every.some((row) => row[3] > 0);
  const y = valueAxis(every, isLog, floor > 100 ? 5 : 3);
  const across = (step) => ACROSS * (inset + ((1 - 2 * inset) * (step - first)) / (last - first));
  const down = (value) => bottom - y.share(value) * (bottom - top);
  const upright = (step, end = bottom) => `M${across(step)} ${top}V${end}`;
  const isShown = (step) => step !== null && first <= step && step <= last;

  const svg = svgElement("svg", { viewBox: `0 0 ${ACROSS} ${floor}`, preserveAspectRatio: "none" });
  svg.style.height = `${floor}px`;
  chart.classList.add("nbt-zoomed");
  chart.replaceChildren(svg);
  const stroke = (parts, colour, width, more = {}) =>
    svg.append(svgElement("path", { d: parts.join(""), stroke: colour, "stroke-width": width, fill: "none", ...more }));
  const word = (text, style) => (chart.appendChild(make("", text, "span")).style.cssText = style);

  const level = (height) => `M${across(first)} ${Math.round(height) + 0.5}H${across(last)}`;
  stroke(y.ticks.map((value) => level(down(value))), RULE, 1);
  const labels = y.ticks.map((value) => tickText(value, isShare));
  labels.forEach((text, i) => word(text, `top:${down(y.ticks[i]) - 8}px;right:100%;margin-right:2px`));
  chart.style.marginLeft = `${Math.max(34, ...labels.map((text) => DIGIT * text.length + 4))}px`;
  if (hasSteps) {
    const steps = roundValues(first, last, chart.offsetWidth > 400 ? 6 : 3, 1);
    stroke([level(bottom), ...steps.map((step) => `M${across(step)} ${bottom}v4`)], GREY, 1);
    steps.forEach((step, i) => {
      const text = (i ? "" : "step ") + step.toLocaleString("en");
      word(text, `top:${floor}px;left:${across(step) / 10}%;transform:translateX(-50%)`);
    });
  }

  for (const { label, colour, rows } of curves) {
    const ink = colour || "currentColor";
    const point = (row, column) => `${across(row[0])} ${down(row[column])}`;
    const known = rows.filter((row) => !Number.isNaN(row[1]));
    if (known.some((row) => row[2] < row[3])) {
      const outline = [...known.map((row) => point(row, 2)), ...known.map((row) => point(row, 3)).reverse()];
      stroke([`M${outline.join(" ")}z`], ink, 1, { fill: ink, opacity: 0.22 });
    }
    const joins = (i) => i > 0 && !Number.isNaN(rows[i - 1][1]);
    const line = (rows) => rows.map((row, i) => (Number.isNaN(row[1]) ? "" : `${joins(i) ? "L" : "M"}${point(row, 1)}h0`));
    const calm = colour || label === "trial" ? smoothed(rows, smoothing, isLog) : rows;
    if (calm !== rows && known.every((row) => row[2] === row[3])) stroke(line(rows), ink, 1, { opacity: 0.45 });
    const hasDiamonds = label.startsWith("val_") && records.get(label).steps.length <= 40;
    if (!(hasDiamonds && curves[0].colour)) {
      stroke(line(calm), ink, colour ? 1.75 : 1.25, label === "trial" ? { "stroke-dasharray": "1 4" } : {});
    }
    if (hasDiamonds) {
      for (const [step, mean] of known) word("◆", `top:${down(mean) - 8}px;left:${across(step) / 10}%;translate:-50%`);
    } else if (zoom && known.length <= 40) stroke(known.map((row) => `M${point(row, 1)}h0`), ink, 4);
    stroke(rows.filter((row) => row[4]).map(([step]) => upright(step, top + 5)), ALARM, 1.5);
  }

  const latest = curves
    .filter(({ label }) => hasSteps && !zoom && label !== "trial")
    .map(({ label, colour }) => [records.get(label).values.at(-1), colour])
    .filter(([value]) => Number.isFinite(value))
    .sort(([a], [b]) => b - a);
  const reached = Math.max(...curves.map(({ label }) => records.get(label).steps.at(-1)));
  latest.forEach(([value, colour], i) => {
    const height = i ? Math.max(down(value), down(latest[0][0]) + 13) : down(value);
    const look = `margin-left:8px;opacity:1;font-size:11px;font-weight:bold;color:${colour || "inherit"}`;
    word(written(value, isShare), `top:${height - 8}px;left:${across(Math.min(reached, last)) / 10}%;${look}`);
  });

  const notes = JSON.parse(chart.dataset.notes).filter(([step]) => isShown(step));
  stroke(notes.map(([step]) => upright(step)), "currentColor", 1, { "stroke-dasharray": "2 3", opacity: 0.7 });
  notes.forEach(([step, text], i) => {
    const room = ((across(notes[i + 1]?.[0] ?? last) - across(step)) / ACROSS) * chart.offsetWidth;
    const fits = floor > 134 && room > DIGIT * text.length + 12;
    if (fits) word(text, `top:2px;left:${across(step) / 10}%;margin-left:8px;opacity:1`);
  });
  if (isShown(replay)) stroke([upright(replay)], REPLAYED, 1.5);

  const packed = (rows) => btoa(String.fromCharCode(...new Uint8Array(Float64Array.from(rows.flat()).buffer)));
  chart.dataset.curves = JSON.stringify(curves.map((c) => [c.label, c.colour, c.isShare, packed(c.rows)]));
  chart.dataset.frame = [first, last, inset, top, bottom].join(" ");
}

export { drawZoomed };
