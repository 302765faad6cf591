// A small notebook that, like Colab, keeps each output in a frame of another origin. It builds a
// widget only where an output names it, and shows the output's HTML if it does not know the widget.

async ({ token, cells, asColab }) => {
  const WIDGET = "application/vnd.jupyter.widget-view+json";

  // Runs in each frame: the part of anywidget's interface that needs no Jupyter.
  function insideFrame() {
    let state, undo;
    let handlers = {};
    const emit = (name, ...values) => [...(handlers[name] ?? [])].forEach((f) => f(...values));
    const model = {
      get: (name) => state[name],
      set: (name, value) => (state[name] = value),
      save_changes() {},
      on: (name, f) => (handlers[name] ??= new Set()).add(f),
      off: (name, f) => handlers[name]?.delete(f),
      send: (content) => parent.postMessage({ id: state.ident, content }, "*"),
    };
    const take = async ({ html, widget, update, custom, buffers }) => {
      if (update) {
        Object.assign(state, update);
        Object.keys(update).forEach((name) => emit(`change:${name}`));
      } else if (custom) {
        emit("msg:custom", custom, buffers.map((buffer) => new DataView(buffer)));
      } else {
        undo?.();
        [state, undo, handlers] = [widget, null, {}];
        document.body.innerHTML = widget ? `<style>${widget._css}</style><div></div>` : html;
        if (!widget) return;
        const url = `data:text/javascript,${encodeURIComponent(widget._esm)}`;
        const { initialize, render } = (await import(url)).default;
        initialize({ model });
        undo = render({ model, el: document.body.lastChild });
      }
    };
    let queue = Promise.resolve();
    onmessage = ({ data }) => (queue = queue.then(() => take(data)));
  }

  const { id } = await (await fetch(`/api/kernels?token=${token}`, { method: "POST" })).json();
  const socket = new WebSocket(`ws://${location.host}/api/kernels/${id}/channels?token=${token}`);
  socket.binaryType = "arraybuffer";
  await new Promise((onopen, onerror) => Object.assign(socket, { onopen, onerror }));
  const send = (msg_type, msg_id, content, metadata = {}) => {
    const header = { msg_type, msg_id, session: "frames", username: "", version: "5.3" };
    socket.send(JSON.stringify({ channel: "shell", header, parent_header: {}, metadata, content }));
  };
  onmessage = ({ data: { id, content } }) =>
    send("comm_msg", `${Math.random()}`, { comm_id: id, data: { method: "custom", content } });

  const states = {};
  const outputs = (window.outputs = []); // with the `data` that a saved file would hold
  const addOutput = (cell, name) => {
    const frame = Object.assign(document.createElement("iframe"), { width: 1000, height: 900 });
    frame.sandbox = "allow-scripts";
    frame.srcdoc = `<body style="font:13px sans-serif"><script>(${insideFrame})()</script>`;
    const loaded = new Promise((resolve) => (frame.onload = resolve));
    document.body.children[cell].append(frame);
    const post = (message) => loaded.then(() => frame.contentWindow.postMessage(message, "*"));
    return outputs[outputs.push({ cell, name, post }) - 1];
  };
  const show = (output, { data, metadata }) => {
    const allowed = !asColab || metadata[WIDGET]?.colab?.custom_widget_manager;
    Object.assign(output, { data, model: allowed && data[WIDGET]?.model_id });
    const html = data["text/html"] ?? data["text/plain"];
    output.post({ html, widget: structuredClone(states[output.model]) });
  };
  const parse = (raw) => {
    if (typeof raw === "string") return { ...JSON.parse(raw), buffers: [] };
    const numbers = new DataView(raw);
    const at = Array.from({ length: numbers.getUint32(0) }, (_, i) => numbers.getUint32(4 * i + 4));
    const [text, ...buffers] = at.map((start, i) => raw.slice(start, at[i + 1]));
    return { ...JSON.parse(new TextDecoder().decode(text)), buffers };
  };
  socket.onmessage = ({ data: raw }) => {
    const { header, parent_header: parent, content, buffers } = parse(raw);
    const name = content.transient?.display_id;
    const kind = header.msg_type;
    if (kind === "comm_open") states[content.comm_id] = content.data.state;
    if (kind === "comm_msg") {
      const { state: update, content: custom } = content.data;
      Object.assign(states[content.comm_id], update);
      for (const output of outputs) {
        if (output.model === content.comm_id) output.post({ update, custom, buffers });
      }
    }
    if (/^(display_data|execute_result)$/.test(kind)) show(addOutput(+parent.msg_id, name), content);
    if (kind === "update_display_data") {
      outputs.filter((output) => output.name === name).forEach((output) => show(output, content));
    }
    if (kind === "error") document.body.children[+parent.msg_id].append(content.evalue);
  };

  document.body.innerHTML = "<section></section>".repeat(cells.length);
  window.runCell = (cell, code = cells[cell]) => {
    const cellId = `vscode-notebook-cell:/views.ipynb#${cell}`;
    const metadata = asColab ? { colab: { cell_id: `${cell}` } } : { cellId };
    document.body.children[cell].replaceChildren();
    outputs.splice(0, Infinity, ...outputs.filter((output) => output.cell !== cell));
    send("execute_request", `${cell}`, { code, silent: false }, metadata);
  };
}
