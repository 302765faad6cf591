// Questions to the kernel, and their replies: see `answer_with` in jupyter/widgets.py.

class Requester {
  constructor(model) {
    this.model = model;
    this.prefix = Math.random().toString(36).slice(2); // every view hears every reply
    this.count = 0;
    this.waiting = new Map();
    this.hear = (reply, buffers) => {
      this.waiting.get(reply.id)?.({ ...reply, buffers });
      this.waiting.delete(reply.id);
    };
    model.on("msg:custom", this.hear);
  }

  /** Resolves to the reply with its `buffers`, or to one that has an `error` to show. */
  ask(question) {
    const id = `${this.prefix}-${this.count++}`;
    return new Promise((resolve) => {
      this.waiting.set(id, resolve);
      try {
        this.model.send({ ...question, id });
      } catch {
        this.hear({ id, error: "The kernel is gone. Run the cell again." });
      }
    });
  }

  dispose() {
    this.model.off("msg:custom", this.hear);
  }
}

export { Requester };
