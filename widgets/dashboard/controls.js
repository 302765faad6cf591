// The controls that display/dashboard/controls.py draws. Each names its message in `data-do`.

import { focusedNear } from "../shared/focus.js";
import { keepKeys } from "../shared/keys.js";

const SLIDING_MS = 70; // between the messages of a slider in motion

function listenToControls(view, send) {
  let waiting = null;
  let timer = null;
  const sendSoon = (message) => {
    waiting = message;
    if (timer) return;
    const flush = () => {
      timer = waiting && setTimeout(flush, SLIDING_MS);
      if (waiting) send(waiting);
      waiting = null;
    };
    flush();
  };

  // When the saved picture is refreshed, the view moves to a new host. A browser makes no click of
  // a press that began before such a move.
  let pressed = null;
  const controlAt = (target) => target.closest("[data-do][data-value]");
  view.addEventListener("pointerdown", ({ target, button }) => {
    pressed = button === 0 && { control: controlAt(target), host: view.parentNode };
  });
  view.addEventListener("pointerup", ({ target }) => {
    const { control, host } = pressed || {};
    if (host !== view.parentNode && control === controlAt(target)) setTimeout(() => pressed && control?.click());
  });
  view.addEventListener("click", ({ target }) => {
    const control = controlAt(target);
    pressed = null;
    if (!control || control.disabled) return;
    if ("copy" in control.dataset) copyCode(view, control);
    else send({ do: control.dataset.do, value: JSON.parse(control.dataset.value) });
  });
  view.addEventListener("input", ({ target }) => {
    if (target.type !== "range") return;
    if ("power" in target.dataset) {
      const box = target.parentElement.querySelector(".nbt-box");
      box.value = powerOfTen(target.value);
      box.heldUntil = Infinity;
    } else {
      sendSoon({ do: target.dataset.do, value: target.valueAsNumber });
    }
  });
  view.addEventListener("change", ({ target }) => {
    const tell = (value) => send({ do: target.dataset.do, value });
    if (target.tagName === "SELECT") tell(JSON.parse(target.value));
    else if ("power" in target.dataset) {
      target.parentElement.querySelector(".nbt-box").heldUntil = performance.now() + 500;
      tell(powerOfTen(target.value));
    }
  });
  listenToBoxes(view, send);
  // The kernel does not refresh the picture under a hand that is using it.
  view.addEventListener("pointerdown", () => send({ do: "touch" }));
  view.addEventListener("input", ({ target }) => target.type === "text" && send({ do: "touch" }));
  keepKeys(view);
}

/**
 * Send a typed number on Enter, or when its box is left. A box also loses the focus when the view
 * moves to a new host, and `change` would then send the 1 of a half-typed 1e-4.
 */
function listenToBoxes(view, send) {
  let edited = null;
  const commit = (box) => {
    if (box !== edited) return;
    const value = Number(box.value.trim().replace(",", ".") || NaN);
    const valid = Number.isFinite(value) && value >= 0;
    box.setCustomValidity(valid ? "" : "Type a number, 0 or more, such as 0.01 or 1e-3.");
    edited = null;
    if (valid) send({ do: box.dataset.do, value });
    else box.reportValidity();
  };
  view.addEventListener("input", ({ target }) => target.type === "text" && (edited = target));
  view.addEventListener("keydown", ({ target, key }) => key === "Enter" && commit(target));
  view.addEventListener("focusout", ({ target }) => {
    const host = view.parentNode;
    // Leaving the window keeps the focus where it is, and is no answer either.
    const isLeft = () => view.isConnected && view.parentNode === host && focusedNear(view) !== target;
    queueMicrotask(() => isLeft() && commit(target));
  });
}

function powerOfTen(exponent) {
  return Number((10 ** exponent).toPrecision(2));
}

/** A field that has been used ignores its attributes. Follow them again, unless it is in use. */
function syncControls(view) {
  for (const input of view.querySelectorAll("input")) {
    if (input === focusedNear(view) || input.heldUntil > performance.now()) continue;
    if (input.value !== input.defaultValue) input.value = input.defaultValue;
    input.setCustomValidity("");
  }
  if (view.copied?.matches("[data-copy]:is(:focus, :hover)")) view.copied.textContent = "Copied";
  else view.copied = null;
  for (const menu of view.querySelectorAll("select")) {
    const index = [...menu.options].findIndex((option) => option.defaultSelected);
    if (menu !== focusedNear(view) && menu.selectedIndex !== index) menu.selectedIndex = index;
  }
}

/** The code stays selected, for where a page may not write to the clipboard. */
async function copyCode(view, button) {
  const code = (button.closest(".nbt-finding") ?? view).querySelector(".nbt-snippet, .nbt-code pre");
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    if (!document.execCommand("copy")) return;
  }
  button.textContent = "Copied";
  view.copied = button; // or the next frame would take that back
}

export { listenToControls, syncControls };
