// A workaround, and the one place where we use private parts of ipywidgets.
//
// anywidget gives a module two seconds to load. On a page too busy for that it still starts the
// widget, but drops every message from the kernel for good, so the controls would be dead. It has
// no setting for the limit. So we go round it, to the `_handle_comm_msg` that its model inherits.
// If that method goes, this does nothing, and tests/browser/test_slow_browser.py fails.

/** If this widget came too late, have ipywidgets' own handler take its messages. */
async function hearEvenIfLate(model) {
  try {
    const whole = await model.widget_manager.get_model(model.get("ident"));
    const nothing = { content: { data: {} } };
    if (await whole._handle_comm_msg(nothing).then(() => true, () => false)) return;
    const anywidget = Object.getPrototypeOf(whole);
    whole.comm.on_msg(Object.getPrototypeOf(anywidget)._handle_comm_msg.bind(whole));
    whole.comm.send({ method: "request_state" }, {}); // for what was dropped
  } catch {
    // A front end without ipywidgets' models has no such limit either.
  }
}

export { hearEvenIfLate };
