// Which keys a view's controls keep from the notebook. The rest go on to its shortcuts, as Ctrl+S must.

const MOVING = /^(Arrow|Page|Home$|End$)/;
const EDITING = /^([acvxyz]|Arrow(Left|Right)|Home|End|Backspace|Delete)$/i; // with Ctrl, Alt or ⌘

/** Whether the browser does something with this key in the control that has the focus. */
function isForControl({ target, key, ctrlKey, metaKey, altKey, shiftKey }) {
  const typing = target.matches("input:not([type=range])");
  if (ctrlKey || metaKey || altKey) return typing && EDITING.test(key);
  if (key === "Enter" && shiftKey) return false; // which runs the cell
  if (typing) return !/^F\d/.test(key);
  if (key === "Enter" || key === " ") return target.matches("button, select, summary");
  if (MOVING.test(key)) return target.matches("input, select");
  return key.length === 1 && target.matches("select");
}

function keepKeys(root) {
  root.addEventListener("keydown", (event) => isForControl(event) && event.stopPropagation());
}

export { isForControl, keepKeys };
