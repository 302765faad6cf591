"""The API reference is what the docstrings say now."""

import importlib.util

import pytest
from manual_pages import ROOT

import nbtensor as nbt


@pytest.fixture(scope="module")
def script():
    path = ROOT / "scripts" / "write_reference.py"
    spec = importlib.util.spec_from_file_location("write_reference", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_reference_is_up_to_date(script):
    saved = {path.name: path.read_text(encoding="utf-8") for path in script.FOLDER.iterdir()}
    fresh = script.pages()
    stale = [name for name in sorted(saved | fresh) if saved.get(name) != fresh.get(name)]
    assert stale == [], "Run `make reference`."


def test_every_public_name_has_a_docstring(script):
    assert script.undocumented() == []


def test_a_missing_docstring_is_noticed(script, monkeypatch):
    monkeypatch.setattr(nbt.fit, "__doc__", None)
    monkeypatch.setattr(nbt.Run.stop, "__doc__", None)
    assert {"nbtensor.fit", "nbtensor.Run.stop"} <= set(script.undocumented())


def test_a_docstring_becomes_markdown(script):
    doc = """x**2 <y>, as `a**b`.

        def f():
            one

            two

    Args:
        x: Either | or,
            on two lines.
    """
    assert script.prose(doc) == [
        r"x\*\*2 \<y>, as `a**b`.",
        "```\ndef f():\n    one\n\n    two\n```",
        "| Argument | Meaning |\n|---|---|\n" + r"| `x` | Either \| or, on two lines. |",
    ]


def test_a_signature_has_defaults_and_no_annotations(script):
    def f(x: int, /, mode: str = "a", *, dtype=nbt.float32, then=nbt.sin, sizes=(1,)) -> int: ...

    assert script.signature("f", f) == 'f(x, /, mode="a", *, dtype=float32, then=sin, sizes=(1,))'
