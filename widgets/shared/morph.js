// Changing a picture in place. An image that is given a new source keeps showing the old one until
// the new one is ready, whereas a new image starts blank and flickers.

/** Make the content of `element` equal to `html`, keeping every node that can stay. */
function morph(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  for (const fold of template.content.querySelectorAll("details")) fold.drawnOpen = fold.open;
  morphChildren(element, template.content);
}

function morphChildren(parent, wanted) {
  const present = [...parent.childNodes];
  const targets = [...wanted.childNodes];
  targets.forEach((target, i) => {
    const node = present[i];
    if (!node) parent.append(target);
    else if (node.nodeName !== target.nodeName) node.replaceWith(target);
    else if (node.nodeType === Node.ELEMENT_NODE) morphElement(node, target);
    else if (node.nodeValue !== target.nodeValue) node.nodeValue = target.nodeValue;
  });
  for (const node of present.slice(targets.length)) node.remove();
}

function morphElement(element, target) {
  if ("drawnOpen" in target) {
    // What the reader has opened or closed stays so, until the picture itself changes it.
    if (element.drawnOpen === target.drawnOpen) target.open = element.open;
    element.drawnOpen = target.drawnOpen;
  }
  for (const name of element.getAttributeNames()) {
    if (!target.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of target.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  morphChildren(element, target);
}

export { morph };
