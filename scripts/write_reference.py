"""Write the API reference in docs/reference/ from the docstrings.

Usage: python scripts/write_reference.py

Signatures leave out annotations, which each release of Python and NumPy prints in its own way.
"""

import inspect
import json
import re
import textwrap
from importlib import import_module
from pathlib import Path

import numpy as np

from nbtensor.core.name_hints import signature_of
from nbtensor.io.files import replacing

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTICE = "<!-- `make reference` writes this page. Change the docstrings instead. -->"
WIDTH = 96
# Users get these from a function, or subclass them, so their constructors are left out.
NOT_CONSTRUCTED = {
    "Dataset",
    "Distribution",
    "Function",
    "Module",
    "Predictor",
    "Run",
    "Sweep",
    "Tensor",
}

# For each page: its module, what users call that, and the page of the manual that introduces it.
PAGES = {
    "nbtensor.md": ("nbtensor", "nbt", "[Tensors](../tensors.md)"),
    "nn.md": ("nbtensor.nn", "nn", "[Layers and losses](../nn.md)"),
    "nn-init.md": ("nbtensor.nn.init", "nn.init", "[Initialisers](../nn.md#initialisers)"),
    "optim.md": ("nbtensor.optim", "optim", "[Optimisers](../optim.md)"),
    "random.md": ("nbtensor.random", "nbt.random", "[Tensors](../tensors.md#random-numbers)"),
    "linalg.md": ("nbtensor.linalg", "nbt.linalg", "[Linear algebra](../linalg.md)"),
    "fft.md": ("nbtensor.fft", "nbt.fft", "[Fourier transforms](../fft.md)"),
    "distributions.md": (
        "nbtensor.distributions",
        "distributions",
        "[Distributions](../distributions.md)",
    ),
    "data.md": ("nbtensor.data", "nbt.data", "[Data](../data.md)"),
    "estimators.md": ("nbtensor.estimators", "estimators", "[scikit-learn](../scikit-learn.md)"),
}


def exports(module):
    """What a module offers, by name, in alphabetical order."""
    names = getattr(module, "__all__", None)
    if names is None and "__getattr__" in vars(module):  # it stands for a part that is left out
        return {}
    if names is None:
        own = (n for n, v in vars(module).items() if _home(v) == module.__name__)
        names = [name for name in own if not name.startswith("_")]
    return {name: getattr(module, name) for name in sorted(names, key=lambda n: (n.lower(), n))}


def members(kind, public):
    """The methods and properties of a class, except those that a class in `public` describes."""
    described = {base for parent in kind.__mro__[1:] if parent in public for base in parent.__mro__}
    bases = [base for base in kind.__mro__ if base not in described and _is_ours(base)]
    names = sorted({name for base in bases for name in vars(base) if not name.startswith("_")})
    found = {name: getattr(kind, name, None) for name in names}
    # scikit-learn adds methods to its subclasses, with a text that differs between its releases.
    found = {n: v for n, v in found.items() if not _home(v).startswith("sklearn")}
    return {n: v for n, v in found.items() if inspect.isroutine(v) or isinstance(v, property)}


def public_classes():
    modules = [import_module(module) for module, _, _ in PAGES.values()]
    return {v for module in modules for v in exports(module).values() if inspect.isclass(v)}


def undocumented():
    """The public names that have no docstring. A method may inherit one; a class may not."""
    public, missing = public_classes(), []
    for module in [*(module for module, _, _ in PAGES.values()), "nbtensor.mx"]:
        for name, value in exports(import_module(module)).items():
            if (callable(value) or inspect.ismodule(value)) and not value.__doc__:
                missing.append(f"{module}.{name}")
            if inspect.isclass(value) and value in public:
                bare = [n for n in members(value, public) if not _member_doc(value, n)]
                missing += [f"{module}.{name}.{member}" for member in bare]
    return missing


def _home(value):
    return getattr(value, "__module__", None) or ""


def _is_ours(value):
    return _home(value).partition(".")[0] == "nbtensor"


def _member_doc(kind, name):
    found = (getattr(base, name) for base in kind.__mro__ if hasattr(base, name))
    return next((member.__doc__ for member in found if member.__doc__), None)


def default_text(value):
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(default_text, value))}{',' * (len(value) == 1)})"
    if isinstance(value, np.dtype):
        return value.name
    if value is None or isinstance(value, int | float):
        return repr(value)
    return getattr(value, "__name__", "...")


class _Verbatim(str):
    __repr__ = str.__str__


def signature(name, function, *, skip_first=False):
    """`name(a, b=1)`, wrapped to the width of the page."""
    plain = []
    for parameter in list(signature_of(function).parameters.values())[skip_first:]:
        if parameter.default is not parameter.empty:
            parameter = parameter.replace(default=_Verbatim(default_text(parameter.default)))
        plain.append(parameter.replace(annotation=parameter.empty))
    text = f"{name}{inspect.Signature(plain)}"
    return textwrap.fill(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def escaped(text):
    """A docstring's sentences as Markdown: outside backticks, `x**2` must not turn bold."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"[*<\[~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", part) for part in parts[::2]]
    return "".join(parts)


def prose(doc):
    """A docstring as blocks of Markdown. A section such as `Args:` becomes a table."""
    blocks = []
    for block in re.split(r"\n\n+", inspect.cleandoc(doc or "")):
        if block.startswith("    "):
            code = re.sub(r"(?m)^ {4}", "", block)
            if blocks and blocks[-1].startswith("```"):  # an example with blank lines in it
                code = f"{blocks.pop()[4:-4]}\n\n{code}"
            blocks.append(f"```\n{code}\n```")
        elif section := re.match(r"(Args|Attributes|Raises|Returns):\n", block):
            blocks.append(_section(section[1], textwrap.dedent(block[section.end() :])))
        elif block:
            blocks.append(escaped(block))
    return blocks


def _section(title, body):
    if title == "Returns":
        return f"**Returns:** {escaped(' '.join(body.split()))}"
    column = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Error"}[title]
    rows = [f"| {column} | Meaning |", "|---|---|"]
    for entry in re.split(r"\n(?=\S)", body):
        name, _, meaning = " ".join(entry.split()).partition(": ")
        rows.append(f"| `{name}` | " + escaped(meaning).replace("|", r"\|") + " |")
    return "\n".join(rows)


def anchor(name, siblings):
    """The id that a heading gets. Names that differ only in case, as `ELU` and `elu`, count up."""
    earlier = [n for n in siblings[: siblings.index(name)] if n.lower() == name.lower()]
    return f"#{name.lower()}{f'-{len(earlier)}' if earlier else ''}"


def describe_class(name, kind, prefix, public, functions):
    blocks = []
    is_error = issubclass(kind, BaseException)
    if not _is_ours(kind):  # its docstring changes with the other library's releases
        return [f"The same class as `{_home(kind).partition('.')[0]}`'s `{name}`."]
    if not is_error and name not in NOT_CONSTRUCTED:
        constructor = kind.__init__ if inspect.isfunction(kind.__init__) else lambda self: None
        blocks.append(f"```\n{signature(f'{prefix}.{name}', constructor, skip_first=True)}\n```")
    blocks += prose(kind.__doc__)
    if parents := kind.__bases__ if is_error else [b for b in kind.__mro__[1:] if b in public][:1]:
        blocks.append(f"A subclass of {' and '.join(f'`{base.__name__}`' for base in parents)}.")
    shared = []
    for attribute, member in members(kind, public).items():
        if attribute in functions and member.__doc__ == f"See `nbt.{attribute}`.":
            shared.append(f"[`{attribute}`](#{attribute})")
            continue
        if not member.__doc__ and attribute != "forward":  # the base class tells all there is
            continue
        call = attribute
        if not isinstance(member, property):
            is_static = isinstance(inspect.getattr_static(kind, attribute), staticmethod)
            takes_self = not is_static and not inspect.ismethod(member)
            call = " ".join(signature(attribute, member, skip_first=takes_self).split())
        blocks += [f"**`{name}.{call}`**", *prose(member.__doc__)]
    if shared:
        blocks.append(_wrapped(f"These functions are methods too: {', '.join(shared)}."))
    return blocks


def group_of(value):
    if inspect.isclass(value):
        return "Errors and warnings" if issubclass(value, BaseException) else "Classes"
    if inspect.ismodule(value):
        return "Modules"
    if isinstance(value, np.dtype):
        return "Dtypes"
    return "Functions" if callable(value) else "Constants"


def module_page(module_name, prefix, guide, public):
    module = import_module(module_name)
    values = exports(module)
    groups = {
        title: [name for name, value in values.items() if group_of(value) == title]
        for title in ("Classes", "Functions", "Errors and warnings")
    }
    headings = [name for names in groups.values() for name in names]
    links = {name: f"[`{name}`]({anchor(name, headings)})" for name in headings}
    files = {source: file for file, (source, _, _) in PAGES.items()}
    links |= {n: f"[`{n}`]({files[v.__name__]})" for n, v in values.items() if inspect.ismodule(v)}

    blocks = [NOTICE, f"# `{module_name}`", *prose(module.__doc__), f"See also {guide}."]
    for title in ("Modules", *groups, "Dtypes", "Constants"):
        if names := [name for name, value in values.items() if group_of(value) == title]:
            blocks.append(
                _wrapped(f"**{title}:** {' '.join(links.get(n, f'`{n}`') for n in names)}")
            )
    for title, names in groups.items():
        blocks += [f"## {title}"] if names else []
        for name in names:
            value = values[name]
            blocks.append(f"### `{name}`")
            if value.__name__ != name and values.get(value.__name__) is value:
                blocks.append(f"Another name for {links[value.__name__]}.")
            elif inspect.isclass(value):
                blocks += describe_class(name, value, prefix, public, values)
            else:
                blocks += [f"```\n{signature(f'{prefix}.{name}', value)}\n```"]
                blocks += prose(value.__doc__)
    return blocks


def mxnet_page():
    """Only names: they mean what they mean in MXNet."""
    mx = import_module("nbtensor.mx")
    blocks = [NOTICE, "# `nbtensor.mx`", *prose(mx.__doc__)]
    blocks.append("These are its names. [MXNet](../mxnet.md) lists the departures and the gaps.")
    waiting, seen = [("mx", mx)], {mx}
    while waiting:
        path, module = waiting.pop()
        values = exports(module)
        inner = {n: v for n, v in values.items() if inspect.ismodule(v)}
        if names := [f"`{name}`" for name in values if name not in inner]:
            blocks += [f"## `{path}`", _wrapped(" ".join(names))]
        fresh = []
        for name, submodule in inner.items():
            if submodule in seen:
                continue
            seen.add(submodule)
            fresh.append((f"{path}.{name}", submodule))
        waiting += reversed(fresh)
    return blocks


def _wrapped(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def pages():
    """The text of every page, by the name of its file."""
    public = public_classes()
    blocks = {file: module_page(*entry, public) for file, entry in PAGES.items()}
    blocks["mx.md"] = mxnet_page()
    return {file: "\n\n".join(page) + "\n" for file, page in blocks.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages().items():
        with replacing(FOLDER / file) as draft:
            draft.write_bytes(text.encode())
