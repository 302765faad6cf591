// The explorer in a saved HTML file. Its answers were worked out by display/explorer/explorer.py.

import { ExplorerView } from "./view.js";

async function readArchive(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function answerFrom({ tables, texts, cards }) {
  const unpack = (value, key) => {
    if (key === "state" || key === "tabs" || value === null) return value;
    if (Array.isArray(value)) return value.map((each) => unpack(each));
    if (typeof value === "string") return texts[value];
    if (typeof value !== "object") return value;
    return Object.fromEntries(Object.entries(value).map(([k, v]) => [k, unpack(v, k)]));
  };
  // A long pass or loop has gaps. Cross them in the direction of travel.
  const look = (name, wanted, rising) => {
    const rows = tables[name];
    const row = rising ? rows.find(([n]) => n >= wanted) : rows.findLast(([n]) => n <= wanted);
    return (row ?? rows.at(rising ? -1 : 0))[1];
  };
  let last = { step: 0, turn: 0 };
  return async ({ card, mode, step, colour, loop, turns, action }) => {
    if (card !== undefined) return cards[card] ?? { html: "This file does not hold this card." };
    const seeking = action?.[0] === "seek";
    const turn = seeking ? action[1] : (turns[loop] ?? Infinity);
    if (seeking && mode !== "overview") step = look(`seek ${loop} ${mode}`, turn, turn > last.turn);
    const reply =
      mode === "overview"
        ? look(`overview ${loop} ${colour}`, turn, turn > last.turn)
        : look(mode, step, step > last.step);
    last = { step: reply.state.step, turn: reply.strip?.turn ?? 0 };
    return unpack(reply);
  };
}

const host = document.getElementById("graph");
const archive = await readArchive(host.dataset.archive);
host.replaceChildren(new ExplorerView(archive.opening, answerFrom(archive), { live: false }).root);
