"""Rules of the source that import-linter cannot check."""

import ast
from pathlib import Path

import nbtensor as nbt
from nbtensor import hooks

SOURCE = Path(nbt.__file__).parent


def test_hooks_lead_only_to_views_and_clusters():
    folders = {module.split(".")[1] for module, _ in hooks._PROVIDERS.values()}
    assert folders <= {"cluster", "display", "jupyter"}


def test_the_lists_of_public_names_agree():
    body = ast.parse((SOURCE / "__init__.py").read_text()).body
    (for_type_checkers,) = (statement.body for statement in body if isinstance(statement, ast.If))
    lazy = {name: f"nbtensor.{module}" for name, module in nbt._LAZY.items()}
    lazy |= dict.fromkeys(nbt._SUBMODULES, "nbtensor")
    del lazy["load_ipython_extension"], lazy["unload_ipython_extension"]
    assert {name.name: line.module for line in for_type_checkers for name in line.names} == lazy
    assert lazy.keys() - set(nbt.__all__) == {"__array_namespace_info__"}


def test_what_traced_code_can_call_raises_through_refusal():
    """Otherwise that code could catch the error, and be compiled down the wrong branch."""
    folders = ("core", "arrays", "transforms", "nn", "optim", "mx")
    files = [file for folder in folders for file in (SOURCE / folder).rglob("*.py")]
    assert [file for file in files if "CompileError(" in file.read_text("utf-8")] == []
