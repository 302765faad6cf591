/** The element with the focus. In a shadow root, as in marimo, the document knows only the host. */
function focusedNear(element) {
  return element.getRootNode().activeElement;
}

export { focusedNear };
