"""Start a private JupyterLab, and use its notebooks as a person would."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager

import nbformat
from lab_start import wait_until_listening

PATIENCE = 60  # seconds; generous, because only a failing test waits this long

SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    # Cells outside the window stay in the page, so that tests can find their outputs.
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
}


class Server:
    """JupyterLab on loopback, with a token, reading and writing only under `home`."""

    def __init__(self, home, program=(sys.executable, "-m", "jupyterlab"), environment=os.environ):
        self.home = home
        self.program, self.environment = program, environment
        self.root = home / "notebooks"
        self.root.mkdir()
        self.token = secrets.token_hex(16)
        self.url = None

    @contextmanager
    def running(self):
        self._write_settings()
        log = self.home / "server.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                self._command(), env=self.variables(), cwd=self.home, stdout=output, stderr=output
            )
            try:
                info = wait_until_listening(process, self.home / "runtime", log, PATIENCE)
                self.url = info["url"]
                yield self
            finally:
                process.terminate()  # the server stops its kernels on the way out
                try:
                    process.wait(20)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()

    def _command(self):
        is_lab = not str(self.program[0]).endswith(("-server", "-nbclassic"))
        return [
            *(*self.program, "--no-browser", *["--expose-app-in-browser"] * is_lab),
            "--ServerApp.ip=127.0.0.1",
            "--ServerApp.port=0",
            "--ServerApp.allow_root=True",
            f"--ServerApp.root_dir={self.root}",
            "--ServerApp.jpserver_extensions=jupyter_lsp=False",
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
        ]

    def variables(self):
        folders = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        private = {name: str(self.home / folder) for name, folder in folders.items()}
        return {**self.environment, **private, "JUPYTER_TOKEN": self.token}

    def _write_settings(self):
        for plugin, values in SETTINGS.items():
            path = self.home / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))


class Lab:
    """One browser tab of JupyterLab. `page` is Playwright's; `errors` are uncaught in scripts."""

    def __init__(self, server, page):
        self.server = server
        self.page = page
        self.errors = []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.goto(f"{server.url}lab?reset&token={server.token}")
        self._wait_until_restored()
        if page.evaluate("!jupyterapp.shell.leftCollapsed"):
            self.command("application:toggle-left-area")

    def notebook(self, *sources):
        """Write a notebook with these code cells, and open it on a new kernel."""
        cells = [nbformat.v4.new_code_cell(source.strip("\n")) for source in sources]
        kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        return self.open(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}))

    def open(self, content, *, kernel=True):
        """Open a copy of `content`, a notebook as nbformat reads it."""
        path = self.server.root / f"{secrets.token_hex(4)}.ipynb"
        nbformat.write(content, path)
        return Notebook(self, path, kernel=kernel)

    def theme(self, name):
        """Switch to the "light" or the "dark" theme."""
        title = f"JupyterLab {name.title()}"
        if self.page.evaluate("document.body.dataset.jpThemeName") != title:
            self.command("apputils:change-theme", theme=title)
            self.page.wait_for_selector(f'body[data-jp-theme-name="{title}"]', state="attached")
            self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def resize(self, width, height=1000):
        self.page.set_viewport_size({"width": width, "height": height})

    def reload(self):
        """Load the page again. Its notebooks come back, on the kernels that they had."""
        self.page.reload()
        self._wait_until_restored()

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }",
            [name, arguments],
        )

    def clear(self):
        """Close every notebook and stop every kernel."""
        self.page.evaluate(
            """async () => {
                for (const widget of [...jupyterapp.shell.widgets("main")]) {
                    if (widget.context) widget.dispose();
                }
                await jupyterapp.serviceManager.sessions.shutdownAll();
            }"""
        )

    def _wait_until_restored(self):
        self.page.wait_for_function("window.jupyterapp !== undefined")
        self.page.evaluate("async () => { await jupyterapp.restored; }")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


class Notebook:
    """An open notebook. Cells are counted from 0."""

    def __init__(self, lab, path, *, kernel):
        self.lab = lab
        self.page = lab.page
        self.path = path
        self._open({} if kernel else {"shouldStart": False, "shouldReuse": False})
        if kernel:
            self._evaluate(
                "await panel.sessionContext.ready; await panel.sessionContext.session.kernel.info;"
            )

    def start(self, index=None):
        """Start one cell, or all of them, and return at once."""
        if index is not None:
            self._evaluate(f"panel.content.activeCellIndex = {index};")
        command = "notebook:run-all-cells" if index is None else "notebook:run-cell"
        self._evaluate(
            f"""panel.testIsRunning = true;
            jupyterapp.commands.execute("{command}").finally(() => panel.testIsRunning = false);"""
        )

    @property
    def running(self):
        return self._evaluate("return panel.testIsRunning === true;")

    def wait(self):
        """Wait until what was started has ended."""
        self.page.wait_for_function("!jupyterapp.shell.currentWidget.testIsRunning")

    def run(self, index=None):
        """Run one cell, or all of them, to the end. An error in a cell fails the test."""
        self.start(index)
        self.wait()
        cells = self._evaluate("return panel.model.toJSON().cells;")
        for cell in cells if index is None else [cells[index]]:
            for output in cell.get("outputs", []):
                assert output["output_type"] != "error", "\n".join(output["traceback"])

    def interrupt(self):
        self._evaluate("await panel.sessionContext.session.kernel.interrupt();")

    def output(self, index):
        """A Playwright locator for the output area of a cell."""
        panel = self._evaluate("return panel.id;")
        cells = self.page.locator(f'[id="{panel}"] .jp-Notebook .jp-Cell')
        return cells.nth(index).locator(".jp-Cell-outputArea")

    def printed(self, index):
        """What a cell that has ended has printed. The page may draw that a few frames later."""
        outputs = self._evaluate(f"return panel.model.cells.get({index}).outputs.toJSON();")
        return "".join(one["text"] for one in outputs if one.get("name") == "stdout").strip()

    def saved_once_it_says(self, index, words):
        """The HTML of a cell's outputs on disk. A picture is renewed later than its live view."""
        self.page.wait_for_function(
            """([index, words]) => {
                const cell = jupyterapp.shell.currentWidget.model.cells.get(index);
                return JSON.stringify(cell.outputs.toJSON()).includes(words);
            }""",
            arg=[index, words],
        )
        return [output.data["text/html"] for output in self.save().cells[index].outputs]

    def refresh_picture(self, index):
        """Have the latest dashboard renew its saved picture, which moves its view to a new host."""
        host = self.output(index).locator(".nbt-live").evaluate_handle("view => view.parentNode")
        code = "list(nbt.jupyter.channel._receivers.values())[-1]._refresh()"
        self._evaluate(f"panel.sessionContext.session.kernel.requestExecute({{code: {code!r}}});")
        self.page.wait_for_function("host => !host.isConnected", arg=host)

    def save(self):
        """Save, and return what is now on disk."""
        self._evaluate("await panel.context.save();")
        return nbformat.read(self.path, as_version=4)

    def reopen(self, *, trusted):
        """Save, and open a copy with no kernel: as its author would, or as a stranger would."""
        content = self.save()
        if not trusted:
            content.metadata["copy"] = secrets.token_hex(4)  # no longer what the server signed
        copy = self.lab.open(content, kernel=False)
        state = copy._evaluate(
            """return {
                kernel: Boolean(panel.sessionContext.session?.kernel),
                trusted: [...panel.model.cells].every(cell => cell.type !== "code" || cell.trusted),
            };"""
        )
        assert state == {"kernel": False, "trusted": trusted}
        return copy

    def close_and_open(self):
        """Save, close the notebook's tab, and open it again on the kernel that it had."""
        self.save()
        self._evaluate(
            """const closed = new Promise(done => panel.context.disposed.connect(done));
            panel.dispose();
            await closed;"""
        )
        self._open({})

    def screenshot(self, path, index=None):
        """Save a PNG of the output of one cell, or of the whole window."""
        (self.page if index is None else self.output(index)).screenshot(path=path)

    def _open(self, preference):
        self.lab.command("docmanager:open", path=self.path.name, kernelPreference=preference)
        self._evaluate("await panel.context.ready; await panel.revealed;")

    def _evaluate(self, body):
        """Run JavaScript with `panel` set to this notebook, which is brought to the front."""
        self.page.wait_for_function(
            """name => {
                const { shell } = jupyterapp;
                const panel = [...shell.widgets("main")].find(w => w.context?.path === name);
                if (panel && shell.currentWidget !== panel) shell.activateById(panel.id);
                return shell.currentWidget === panel;
            }""",
            arg=self.path.name,
        )
        return self.page.evaluate(
            f"async () => {{ const panel = jupyterapp.shell.currentWidget; {body} }}"
        )
