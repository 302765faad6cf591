// The pointer on a chart: values under it, a drag to zoom, and a click to add a point.
//
// A chart says where its axes lie in `data-frame`, and holds its numbers in `data-curves`: see
// display/dashboard/curves.py.

const LEAST_DRAG = 5; // pixels
const COLUMNS = 5; // step, mean, low, high, bad

function frameOf(chart) {
  const [low, high, inset, top, bottom] = chart.dataset.frame.split(" ").map(Number);
  const box = chart.getBoundingClientRect();
  const left = box.left + inset * box.width;
  const width = (1 - 2 * inset) * box.width;
  const share = (x) => Math.min(Math.max((x - left) / width, 0), 1);
  return {
    top: box.top + top,
    height: bottom - top,
    share,
    value: (x) => low + share(x) * (high - low),
    pixel: (value) => left + ((value - low) / (high - low)) * width,
  };
}

function nearestRow(encoded, step) {
  const table = new Float64Array(Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0)).buffer);
  let best = 0;
  for (let i = 0; i < table.length; i += COLUMNS) {
    if (Math.abs(table[i] - step) < Math.abs(table[best] - step)) best = i;
  }
  return table.subarray(best, best + COLUMNS);
}

function written(value, isShare) {
  if (isShare) return `${(100 * value).toFixed(1)}%`;
  const size = Math.abs(value);
  let text = size >= 100 || value === 0 ? value.toFixed(0) : value.toPrecision(3);
  if (size >= 1e6 || (size && size < 1e-3)) text = value.toExponential(2).replace("e+", "e");
  return text.replaceAll("-", "−");
}

function make(className, text = "", tag = "div") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** The lines of the tip, and the step that they are about. */
function describe(chart, frame, x) {
  const curves = JSON.parse(chart.dataset.curves).filter((curve) => curve[3]);
  const rows = curves.map((curve) => nearestRow(curve[3], frame.value(x)));
  if (!rows.length) return null;
  const distance = (step) => Math.abs(frame.pixel(step) - x);
  const step = rows.map((row) => row[0]).sort((a, b) => distance(a) - distance(b))[0];
  const whole = (step) => Math.round(step).toLocaleString("en");
  const lines = [make("nbt-tip-step", `step ${whole(step)}`)];
  curves.forEach(([label, colour, isShare], i) => {
    const [at, mean, low, high, bad] = rows[i];
    const key = make("nbt-tip-key", "", "span");
    key.style.background = colour || "currentColor";
    const notes = [];
    if (low < high) notes.push(`${written(low, isShare)} to ${written(high, isShare)}`);
    if (bad && !Number.isNaN(mean)) notes.push("and NaN or inf");
    if (Math.abs(frame.pixel(at) - frame.pixel(step)) > 3) notes.push(`at ${whole(at)}`);
    const value = make("", Number.isNaN(mean) ? "NaN or inf" : written(mean, isShare), "b");
    lines.push(make(""));
    lines.at(-1).append(key, `${label} `, value, make("nbt-tip-note", ` ${notes.join(", ")}`, "span"));
  });
  const near = JSON.parse(chart.dataset.notes).filter(([at]) => distance(at) <= 5);
  lines.push(...near.slice(-6).map(([at, words]) => make("", `${words} at step ${whole(at)}`)));
  return { step, lines };
}

/** Returns the function to call after each new frame. */
function listenToPointer(view, send) {
  const [rule, brush, tip] = ["nbt-rule", "nbt-brush", "nbt-tip"].map((name) => make(name));
  view.append(rule, brush, tip);
  let chart = null;
  let x = 0;
  let from = null; // where a drag began

  const draw = () => {
    rule.hidden = brush.hidden = tip.hidden = true;
    if (!chart?.isConnected || !chart.dataset.curves) return;
    const frame = frameOf(chart);
    const origin = view.getBoundingClientRect();
    const place = (element, left, width) => {
      element.hidden = false;
      element.style.cssText = `left:${left - origin.left}px;top:${frame.top - origin.top}px;`;
      if (width) element.style.cssText += `width:${width}px;height:${frame.height}px`;
    };
    if (from !== null && Math.abs(x - from) >= LEAST_DRAG) {
      const [a, b] = [from, x].map((end) => frame.pixel(frame.value(end)));
      return place(brush, Math.min(a, b), Math.abs(a - b));
    }
    const found = describe(chart, frame, x);
    if (!found) return;
    const at = frame.pixel(found.step);
    tip.replaceChildren(...found.lines);
    place(rule, at, 1);
    place(tip, origin.left);
    const fits = at + 10 + tip.offsetWidth < origin.right;
    place(tip, fits ? at + 10 : Math.max(at - 10 - tip.offsetWidth, origin.left));
  };

  const follow = (event) => {
    if (from === null) chart = event.target.closest("[data-curves]");
    x = event.clientX;
    draw();
  };
  view.addEventListener("pointermove", follow);
  view.addEventListener("pointerleave", () => {
    chart = from = null;
    draw();
  });
  view.addEventListener("pointerdown", (event) => {
    follow(event);
    if (chart && event.button === 0) from = x;
  });
  view.addEventListener("pointerup", (event) => {
    if (from !== null && Math.abs(event.clientX - from) >= LEAST_DRAG) {
      send({ do: "zoom", value: [from, event.clientX].map(frameOf(chart).value) });
    }
    from = null;
    follow(event);
  });
  view.addEventListener("dblclick", ({ target }) => {
    if (target.closest("[data-curves]")) send({ do: "zoom", value: null });
  });
  view.addEventListener("click", ({ target, clientX, clientY }) => {
    const plane = target.closest("[data-click]");
    if (!plane) return;
    const frame = frameOf(plane);
    const up = 1 - (clientY - frame.top) / frame.height;
    if (up >= 0 && up <= 1) send({ do: plane.dataset.click, value: [frame.share(clientX), up] });
  });
  draw();
  return draw;
}

export { listenToPointer, make, written };
