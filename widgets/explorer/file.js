// The explorer in a saved HTML file. Its answers were worked out by display/explorer/explorer.py.

import { openArchive } from "../shared/archive.js";
import { ExplorerView } from "./view.js";

/** A file has one view of each layer. */
function viewFor(views, { key, search, selected, opened, ...others }) {
  const differs = ([name, value]) => value !== views[0].state[name];
  if (Object.entries(others).some(differs)) return { error: "That needs the notebook." };
  const text = search.trim().toLowerCase();
  if (key) {
    const rows = views.filter(({ name }) => name.toLowerCase().includes(text)).map((v) => v.state.selected);
    const earlier = rows.filter((row) => row < selected);
    const later = rows.filter((row) => row > selected || key === "find");
    const around = key === "next" && !later.length ? rows : later;
    const wanted = ["up", "out"].includes(key) ? Math.max(...earlier) : Math.min(...around);
    if (Number.isFinite(wanted)) selected = wanted;
  }
  const same = views.filter(({ state }) => state.selected === selected);
  const view = same.find(({ state }) => state.opened === opened) ?? same[0];
  if (!view) return { error: "This file does not hold that layer." };
  const panes = Object.entries(view.panes).map(([name, parts]) => [name, parts.join("")]);
  return { ...view, panes: Object.fromEntries(panes), state: { ...view.state, search } };
}

function answerFrom({ tables, texts, cards, layers }) {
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
  const views = layers.map((reply) => unpack(reply));
  let last = { step: 0, turn: 0 };
  return async ({ card, mode, step, colour, loop, turns, action, layers: state }) => {
    if (state) return viewFor(views, state);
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

const [host, archive] = await openArchive();
host.replaceChildren(new ExplorerView(archive.opening, answerFrom(archive), { live: false }).root);
