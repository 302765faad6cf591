"""New environments outside the checkout, for the tests with the marker `install`."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from lab_driver import PATIENCE, Server

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv", "--quiet")
OURS = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")
TOOLS = ("git", "sh", "bash", "basename", "cp", "mkdir", "sed", "uname")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_clone(folder):
    """A repository of the files as they are now, committed or not."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "All", cwd=folder)
    return folder


class Environment:
    """Its PATH has git and the shell's tools, so no Node, compiler or Graphviz can be found."""

    def __init__(self, folder):
        self.bin = folder / "bin"
        run(*UV, "venv", "--seed", "--python", sys.executable, folder)
        for tool in TOOLS:
            (self.bin / tool).symlink_to(shutil.which(tool))
        inherited = {k: v for k, v in os.environ.items() if k not in OURS}
        self.variables = inherited | {"PATH": str(self.bin)}

    def install(self, *wanted, locked=True):
        pins = ("--constraints", ROOT / "requirements.txt") if locked else ()
        options = ("--python", self.bin / "python", *pins)
        run(*UV, "pip", "install", *options, *wanted, env=self.variables, cwd=self.bin)

    def server(self, home, program, *arguments):
        home.mkdir()
        return Server(home, (self.bin / program, *arguments), self.variables)


@contextmanager
def visiting(browser, server, path=""):
    # Jupyter draws only the cells in view.
    with server.running(), browser.new_page(viewport={"width": 1300, "height": 7000}) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error.stack or ""))
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(f"{server.url}{path}?token={server.token}")
        yield page
        assert not [error for error in errors if "blob:" in error]  # where widgets' code comes from
