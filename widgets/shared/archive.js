// What a saved HTML file holds: see `page` in jupyter/assets.py.

function bytesOf(base64) {
  return Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
}

/** Resolves to the element that shows the static picture, and the archive that it carries. */
async function openArchive() {
  const host = document.querySelector("[data-archive]");
  const packed = new Blob([bytesOf(host.dataset.archive)]).stream();
  return [host, await new Response(packed.pipeThrough(new DecompressionStream("gzip"))).json()];
}

export { bytesOf, openArchive };
