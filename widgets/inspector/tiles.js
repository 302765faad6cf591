// Asking the kernel, and keeping the tiles that it sent. display/inspector/tiles.py answers.

import { Requester } from "../shared/requests.js";

const MOST_ASKED = 3; // so that a fast drag leaves no queue of tiles that nobody wants any more
const MOST_TILES = 300;

const BAD = 1; // the block holds a NaN or an infinity
const EMPTY = 2; // it holds no good value

class TileCache {
  /** `onNews` is called when a tile arrives or a question fails. */
  constructor(model, onNews) {
    this.requester = new Requester(model);
    this.onNews = onNews;
    this.forget();
  }

  /** Resolves to the reply, or to null if the kernel could not answer. */
  async ask(question) {
    const reply = await this.requester.ask(question);
    if (!reply.error) return reply;
    this.error = reply.error;
    this.onNews();
    return null;
  }

  forget() {
    this.tiles = new Map();
    this.asked = new Set();
    this.error = null;
  }

  dispose() {
    this.requester.dispose();
  }

  tile(question) {
    const { tiles, asked } = this;
    const key = JSON.stringify(question);
    const tile = tiles.get(key);
    if (tile) {
      tiles.delete(key); // a Map keeps its order, so the least recently used comes first
      tiles.set(key, tile);
    } else if (!asked.has(key) && asked.size < MOST_ASKED && !this.error) {
      asked.add(key);
      this.ask({ ask: "tile", ...question }).then((reply) => {
        asked.delete(key);
        if (reply) tiles.set(key, decodeTile(reply));
        if (tiles.size > MOST_TILES) tiles.delete(tiles.keys().next().value);
        this.onNews();
      });
    }
    return tile;
  }

  /** The blocks of `area` in one piece; null, for now, if a tile of it has yet to come. */
  grid(slice, area, side) {
    const { top, left, rows, columns, block } = area;
    const parts = [];
    for (let i = Math.floor(top / side); i * side < top + rows; i++) {
      for (let j = Math.floor(left / side); j * side < left + columns; j++) {
        parts.push([i * side - top, j * side - left, this.tile({ ...slice, block, place: [i, j] })]);
      }
    }
    if (parts.some(([, , tile]) => !tile)) return null;
    const grid = { ...area, sampled: parts.some(([, , tile]) => tile.sampled) };
    for (const [y, x, { shape, layers }] of parts) {
      const [first, last] = [Math.max(0, -x), Math.min(shape[1], columns - x)];
      for (const [name, layer] of Object.entries(layers)) {
        grid[name] ??= new layer.constructor(rows * columns);
        for (let row = Math.max(0, -y); row < Math.min(shape[0], rows - y); row++) {
          const start = row * shape[1];
          grid[name].set(layer.subarray(start + first, start + last), (row + y) * columns + x + first);
        }
      }
    }
    return grid;
  }
}

function decodeTile({ shape, layers: names, sampled, buffers }) {
  // A buffer may start anywhere in the message, and a Float64Array must be aligned.
  const [flags, ...rest] = buffers.map((b) => b.buffer.slice(b.byteOffset, b.byteOffset + b.byteLength));
  const layers = { flags: new Uint8Array(flags) };
  names.forEach((name, i) => (layers[name] = new Float64Array(rest[i])));
  return { shape, layers, sampled };
}

export { BAD, EMPTY, TileCache };
