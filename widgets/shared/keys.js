// Which keys a view keeps from the notebook. The rest go on to its shortcuts, as Ctrl+S must.

const MOVING = /^(Arrow|Page|Home$|End$)/;
const EDITING = /^([acvxyz]|Arrow(Left|Right)|Home|End|Backspace|Delete)$/i; // with Ctrl, Alt or ⌘

function isUsed({ target, key, ctrlKey, metaKey, altKey, shiftKey }, hasLetters) {
  const typing = target.matches("input:not([type=range])");
  if (ctrlKey || metaKey || altKey) return typing && EDITING.test(key);
  if (typing) return !/^F\d/.test(key);
  if (key === "Enter") return !shiftKey && target.matches("button, select, summary");
  if (key === " " || MOVING.test(key)) {
    return hasLetters || target.matches(key === " " ? "button, select, summary" : "input, select");
  }
  return key.length === 1 && (hasLetters || target.matches("select"));
}

/**
 * Keep the keys that the focused control uses. A view that has `letters` for commands keeps all
 * letters, so that a slip of the finger does not cut or delete a cell.
 */
function keepKeys(root, { letters = false } = {}) {
  root.addEventListener("keydown", (event) => isUsed(event, letters) && event.stopPropagation());
}

export { keepKeys };
