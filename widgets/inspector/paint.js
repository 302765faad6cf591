// Drawing one pane on its canvas. The colours are those of display/palette.py.

import { BAD, EMPTY } from "./tiles.js";
import { cellWriter, numberText } from "./numbers.js";

const POSITIVE = [240, 160, 32];
const NEGATIVE = [53, 160, 220];
const ALARM = [220, 32, 64];
const GREY = [128, 128, 128];
const MONO = "Menlo, Consolas, monospace";
const MOST_RINGS = 30;
const LONGEST_LABEL = 12; // letters

const rgba = (hue, alpha) => `rgba(${hue},${alpha})`;
const hueOf = (value) => (value === 0 ? GREY : value > 0 ? POSITIVE : NEGATIVE);

/**
 * `scene` has the `viewport`, the `margin` for the axes, the pane's `facts`, its `grids` (three
 * for a colour picture), the `depth` at which colours are full, a `picture` scale or null, the
 * `marks` to name, the `cursor` and the `hover` cell.
 */
function paintPane(canvas, scene) {
  const { viewport, margin, grids } = scene;
  const ratio = window.devicePixelRatio || 1;
  canvas.style.height = `${viewport.height + margin.top + 1}px`;
  canvas.width = Math.round((viewport.width + margin.left) * ratio);
  canvas.height = Math.round((viewport.height + margin.top + 1) * ratio);
  const pen = canvas.getContext("2d");
  const ink = getComputedStyle(canvas).color;
  pen.scale(ratio, ratio);
  pen.translate(margin.left, margin.top);
  pen.textBaseline = "middle";
  paintAxes(pen, scene, ink);
  const right = Math.min(viewport.width, viewport.x(viewport.columns));
  const bottom = Math.min(viewport.height, viewport.y(viewport.rows));
  pen.beginPath();
  pen.rect(0, 0, right, bottom);
  pen.clip();
  if (grids) {
    const isDetailed = viewport.showsDigits && grids[0].block.every((side) => side === 1);
    if (viewport.isLine) paintLine(pen, scene, isDetailed, ink);
    else if (isDetailed) paintDigits(pen, scene, ink);
    else paintMap(pen, scene);
    if (!isDetailed) paintMarks(pen, scene, ink, right);
  }
  if (viewport.isLine || !viewport.showsDigits) {
    pen.strokeStyle = rgba(GREY, 0.3);
    pen.lineWidth = 2;
    pen.strokeRect(0, 0, right, bottom);
  }
  if (scene.hover) outlineCell(pen, viewport, scene.hover, ink, 1);
  if (scene.cursor) outlineCell(pen, viewport, scene.cursor, ink, 2);
}

/** Call `visit(i, x, y, width, height)` for each block of `grid`. */
function eachBlock(grid, viewport, visit) {
  const [tall, wide] = grid.block;
  const { cellWidth, cellHeight } = viewport;
  const [x, y] = [viewport.x(grid.left * wide), viewport.y(grid.top * tall)];
  const [width, height] = [wide * cellWidth, tall * cellHeight];
  for (let i = 0; i < grid.flags.length; i++) {
    visit(i, x + (i % grid.columns) * width, y + Math.floor(i / grid.columns) * height, width, height);
  }
}

function paintMap(pen, { viewport, grids, depth, picture }) {
  const [{ values, flags, rows, columns, top, left, block }] = grids;
  const image = new ImageData(columns, rows);
  const put = (i, hue, alpha) => {
    image.data.set(hue, 4 * i);
    image.data[4 * i + 3] = 255 * alpha;
  };
  const light = (value) => (255 * (value - picture[0])) / (picture[1] - picture[0]);
  values.forEach((value, i) => {
    if (flags[i] & BAD) put(i, ALARM, 1);
    else if (flags[i] & EMPTY) put(i, GREY, 0);
    else if (picture) put(i, [0, 1, 2].map((c) => light(grids[c % grids.length].values[i])), 1);
    else put(i, hueOf(value), value === 0 ? 0.13 : 0.04 + 0.76 * Math.min(1, Math.abs(value) / depth));
  });
  const bitmap = new OffscreenCanvas(columns, rows);
  bitmap.getContext("2d").putImageData(image, 0, 0);
  pen.imageSmoothingEnabled = false;
  const [width, height] = [columns * block[1] * viewport.cellWidth, rows * block[0] * viewport.cellHeight];
  pen.drawImage(bitmap, viewport.x(left * block[1]), viewport.y(top * block[0]), width, height);
}

function paintDigits(pen, scene, ink) {
  const { viewport, facts } = scene;
  const [grid] = scene.grids;
  const write = cellWriter(grid, facts.kind, facts.depth);
  eachBlock(grid, viewport, (i, x, y, width, height) => {
    paintCell(pen, scene, i, write, ink, [x + 1, y + 1, width - 2, height - 2]);
  });
}

function paintCell(pen, { viewport, grids, facts }, i, write, ink, [x, y, width, height]) {
  const [{ values, flags }, { depth }] = [grids[0], facts];
  const [value, isBad, isMasked] = [values[i], flags[i] & BAD, flags[i] === EMPTY];
  const alpha = value === 0 ? 0.07 : 0.06 + 0.46 * Math.min(1, Math.abs(value) / depth);
  pen.fillStyle = isBad ? rgba(ALARM, 0.22) : rgba(hueOf(value), isMasked ? 0 : alpha);
  pen.beginPath();
  pen.roundRect(x, y, width, height, 3);
  pen.fill();
  if (isBad) {
    pen.strokeStyle = rgba(ALARM, 1);
    pen.lineWidth = 2;
    pen.beginPath();
    pen.roundRect(x + 1, y + 1, width - 2, height - 2, 3);
    pen.stroke();
  }
  // A number that has lost its sign or some digits to the edge would be read as another number.
  if (x < -3 || x + width > viewport.width + 5 || y < -5 || y + height > viewport.height + 5) return;
  pen.font = `${isBad ? "bold " : ""}12px ${MONO}`;
  pen.textAlign = "right";
  pen.fillStyle = ink;
  pen.globalAlpha = value === 0 || isMasked ? 0.65 : 1;
  pen.fillText(isMasked ? "–" : write(i), x + width - 6, y + height / 2 + 1, width - 10);
  pen.globalAlpha = 1;
}

/** The heights of a line: bars grow from zero, or from the edge if zero is far away. */
function lineScale({ viewport, facts }) {
  let [low, high] = facts.range;
  if (low >= 0 && low <= high / 2) low = 0;
  if (high <= 0 && high >= low / 2) high = 0;
  const floor = viewport.height - (viewport.showsDigits ? 32 : 6);
  const share = (value) => (low === high ? 0.5 : (value / 2 - low / 2) / (high / 2 - low / 2));
  const y = (value) => floor - (floor - 6) * share(value);
  return { low, high, y, base: low > 0 ? floor + 4 : high < 0 ? 2 : y(0) };
}

function paintLine(pen, scene, isDetailed, ink) {
  const { viewport, facts } = scene;
  const [grid] = scene.grids;
  const { y, base } = lineScale(scene);
  const write = isDetailed && cellWriter(grid, facts.kind, facts.depth);
  pen.fillStyle = rgba(GREY, 0.3);
  pen.fillRect(0, base, viewport.width, 1);
  eachBlock(grid, viewport, (i, x, _, width, height) => {
    const gap = width > 6 ? 1 : 0;
    const [start, end] = [Math.round(x) + gap, Math.round(x + width) - gap];
    if (!(grid.flags[i] & EMPTY)) {
      const ends = grid.lows ? [y(grid.highs[i]), y(grid.lows[i])] : [y(grid.values[i]), base];
      const [top, bottom] = [Math.min(...ends) - 0.5, Math.max(...ends) + 0.5];
      const middle = Math.max(top, Math.min(bottom, y(0)));
      pen.fillStyle = rgba(POSITIVE, 0.8);
      pen.fillRect(start, top, end - start, middle - top);
      pen.fillStyle = rgba(NEGATIVE, 0.8);
      pen.fillRect(start, middle, end - start, bottom - middle);
    }
    if (grid.flags[i] & BAD) {
      pen.fillStyle = rgba(ALARM, 1);
      pen.fillRect(x + width / 2 - 1, 0, 2, height - (isDetailed ? 26 : 0));
    }
    if (write) paintCell(pen, scene, i, write, ink, [x + 1, height - 25, width - 2, 22]);
  });
}

function paintMarks(pen, scene, ink, right) {
  const { viewport, marks } = scene;
  const [grid] = scene.grids;
  const ring = (x, y, radius, colour, thickness) => {
    pen.strokeStyle = colour;
    pen.lineWidth = thickness;
    pen.beginPath();
    pen.arc(x, y, radius, 0, 2 * Math.PI);
    pen.stroke();
  };
  if (viewport.isLine || scene.picture) return;
  let rings = 0;
  eachBlock(grid, viewport, (i, x, y, width, height) => {
    if (grid.flags[i] & BAD && rings++ < MOST_RINGS && width < 12) {
      ring(x + width / 2, y + height / 2, 7, rgba(ALARM, 1), 2);
    }
  });
  pen.font = "11px system-ui, sans-serif";
  pen.fillStyle = ink;
  for (const [word, [row, column]] of marks) {
    const [x, y] = [viewport.x(column + 0.5), viewport.y(row + 0.5)];
    if (y < 0 || y > viewport.height) continue;
    ring(x, y, 3, ink, 1);
    pen.textAlign = x < right / 2 ? "left" : "right";
    pen.fillText(word, x < right / 2 ? x + 7 : x - 7, Math.max(8, Math.min(viewport.height - 8, y)));
  }
}

function outlineCell(pen, viewport, [row, column], ink, thickness) {
  const [width, height] = [Math.max(7, viewport.cellWidth), Math.max(7, viewport.cellHeight)];
  pen.strokeStyle = ink;
  pen.lineWidth = thickness;
  pen.globalAlpha = viewport.isLine ? 0.4 : 0.85;
  pen.beginPath();
  pen.roundRect(viewport.x(column + 0.5) - width / 2, viewport.y(row + 0.5) - height / 2, width, height, 2);
  pen.stroke();
  pen.globalAlpha = 1;
}

/** Round indices from `first` on, at least `room` pixels apart, whose cells' middles are in sight. */
function ticks(first, size, cell, length, room) {
  let step = 1;
  for (let i = 0; step * cell < room; i++) step *= [2, 2.5, 2][i % 3];
  const found = [];
  for (let at = Math.ceil((first - 0.5) / step) * step; at < size; at += step) {
    const pixel = (at + 0.5 - first) * cell;
    if (pixel > length) break;
    found.push([String(Math.abs(at)), pixel]);
  }
  return found;
}

/** How many letters the ticks of an axis take. */
function labelLength(labels, size) {
  if (!labels) return String(size - 1).length;
  return Math.min(LONGEST_LABEL, labels.reduce((most, { length }) => Math.max(most, length), 1));
}

function tickText(labels, at, letters) {
  const label = labels?.[at];
  return label?.length > letters ? `${label.slice(0, letters - 1)}…` : (label ?? at);
}

function paintAxes(pen, scene, ink) {
  const { left, top, rows, columns, cellWidth, cellHeight, width, height, isLine } = scene.viewport;
  pen.font = `10px ${MONO}`;
  pen.fillStyle = ink;
  pen.globalAlpha = 0.65;
  pen.textAlign = "center";
  const [rowLabels, columnLabels] = scene.labels;
  // Labels are cut down to the width of a cell, rather than left out, while four letters fit.
  const letters = Math.min(labelLength(columnLabels, columns), Math.max(4, Math.floor(cellWidth / 6) - 1));
  const room = columnLabels ? 6 * letters + 4 : 6 * String(columns).length + 16;
  for (const [at, x] of ticks(left, columns, cellWidth, width, room)) {
    const text = tickText(columnLabels, at, letters);
    if (x + 3 * text.length <= width) pen.fillText(text, x, -8);
  }
  pen.textAlign = "right";
  let labels = ticks(top, rows, cellHeight, height - 4, cellHeight >= 14 ? 14 : 30);
  labels = labels.map(([at, y]) => [tickText(rowLabels, at, LONGEST_LABEL), y]);
  if (isLine) {
    const { low, high, y } = lineScale(scene);
    labels = [...new Set([low, high])].map((value) => [numberText(value), y(value)]);
    if (y(0) > y(high) + 12 && y(0) < y(low) - 12) labels.push(["0", y(0)]);
  }
  for (const [text, y] of labels) pen.fillText(text, -5, y);
  pen.globalAlpha = 1;
}

/** The size at which the colours of a grid of means are full, as `full_depth` finds it. */
function gridDepth(grids) {
  const sizes = Float64Array.from(grids.flatMap(({ values }) => [...values]), Math.abs)
    .filter((size) => size > 0)
    .sort();
  if (!sizes.length) return 1;
  const most = sizes[Math.max(0, sizes.length - 1 - Math.max(1, Math.floor(sizes.length / 500)))];
  return sizes.at(-1) / 2 <= most ? sizes.at(-1) : most;
}

export { paintPane, gridDepth, labelLength };
