"""The JavaScript and CSS of the widgets."""

import base64
import gzip
import json
import posixpath
import re
from functools import cache
from pathlib import Path

from nbtensor.display import html

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the files inside the package; a checkout has them beside it.
FOLDERS = (_PACKAGE / "_static", _PACKAGE.parent / "widgets")

_IMPORT = re.compile(r'^import \{[^}]*\} from "([\w./-]+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export \{[^}]*\};\n", re.MULTILINE)


def read(name: str) -> str:
    """The text of one file, by its path under widgets/."""
    for folder in FOLDERS:
        if (folder / name).is_file():
            return (folder / name).read_text(encoding="utf-8")
    raise FileNotFoundError(
        f"{name} is in neither {FOLDERS[0]} nor {FOLDERS[1]}. Install nbtensor again."
    )


@cache
def module(name: str) -> str:
    """An ES module joined with those it imports, because anywidget takes a single string.

    Modules write `import { a } from "./b.js";` and `export { a };`, and end up in one scope.
    """
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = read(name)
            for imported in _IMPORT.findall(source):
                add(posixpath.normpath(posixpath.join(posixpath.dirname(name), imported)))
            sources[name] = _EXPORT.sub("", _IMPORT.sub("", source))

    add(name)
    return "\n".join(sources.values())


def page(title: str, folder: str, still: str, archive: object) -> str:
    """A web page that shows `still`, until the folder's file.js takes over with `archive`."""
    answers = json.dumps(archive, allow_nan=False).encode()
    packed = base64.b64encode(gzip.compress(answers, 6, mtime=0)).decode()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{html.escape(title)}</title>"
        f"<style>:root{{color-scheme:light dark}}{read(f'{folder}/style.css')}</style>"
        f'<body><div data-archive="{packed}">{still}</div>'
        f'<script type="module">{module(f"{folder}/file.js")}</script></html>'
    )
