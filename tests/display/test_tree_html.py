from collections import namedtuple

import numpy as np
import pytest
from markup import Markup

import nbtensor as nbt
from nbtensor import nn
from nbtensor.display.options import options
from nbtensor.display.tree import holds_arrays, tree_html

EYE = np.eye(2)


def text(value):
    return Markup(tree_html(value)).text


def folds(value):
    """Whether each fold starts open."""
    return ["open" in attrs for tag, attrs in Markup(tree_html(value)).elements if tag == "details"]


@pytest.mark.parametrize(
    "value", [[EYE], (1, EYE), {"a": {"b": [nbt.ones(1)]}}, namedtuple("Pair", "x y")(1, EYE)]
)
def test_collections_with_arrays_get_trees(value):
    assert holds_arrays(value)


def test_other_collections_do_not():
    loop = []
    loop.append(loop)
    subclass = type("Mine", (list,), {})([EYE])
    for value in ([], [1.0] * 10**6, {"a": [1]}, [np.array(["a"])], loop, subclass, "text", EYE):
        assert not holds_arrays(value)


def test_a_row_gives_shape_range_and_spread_and_opens_into_the_values():
    found = text({"x": np.array([[1.0, 3.0]]), "lr": 0.1, "n": np.arange(3)})
    assert found.startswith("dict 3 items cpu 40 B x (1, 2) float64 1 … 3 std 1 0 1 0 1 3 min")
    assert "lr 0.1 n (3,) int64 0 … 2 std 0.816" in found


def test_a_few_arrays_start_open_and_many_closed():
    assert folds([np.eye(2) for _ in range(3)]) == [True] * 3
    assert folds([np.eye(2) for _ in range(4)]) == [False] * 4


def test_a_nan_is_named_on_every_branch_above_it():
    assert text({"a": {"b": [EYE * np.nan], "c": [EYE]}}).count("NaN or inf in 1 array") == 3


def test_a_long_list_is_cut_and_says_so():
    random = np.random.default_rng(0)
    markup = tree_html([random.normal(size=(50, 50)) for _ in range(1000)])
    assert {"1,000 items", "900 more not shown", "≥ 1.91 MiB"} <= set(Markup(markup).words)
    assert len(markup) < 400_000


def test_the_read_limit_is_shared_by_the_tree(monkeypatch):
    monkeypatch.setattr(options, "read_limit", 3000)
    assert "sampled" not in Markup(tree_html([np.ones(1500), np.ones(1500)])).words
    assert Markup(tree_html([np.ones(2000), np.ones(2000), np.ones(9)])).words.count("sampled") == 2


def test_cycles_and_depth_end():
    loop = [EYE]
    loop.append(loop)
    assert "1 the same as list" in text(loop)
    deep = [EYE]
    for _ in range(5000):
        deep = [np.eye(1), deep]
    assert "2 more not shown" in text(deep)


def test_keys_values_and_settings_stay_text():
    evil = "<script>&amp;"
    layer = type("Layer", (nn.Module,), {"extra_repr": lambda self: evil})()
    page = Markup(tree_html({evil: EYE, "note": evil, "layer": layer}, evil))
    assert page.text.count(evil) == 4
    assert "script" not in page.tags


def test_a_module_shows_counts_shapes_and_a_histogram_of_each_weight():
    page = Markup(tree_html(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), "net"))
    assert page.text.startswith(
        "net Sequential 23 parameters float32 cpu 92 B 0 Linear(4, 3) 15 parameters weight (3, 4)"
    )
    assert "1 Tanh 2 Linear(3, 2) 8 parameters weight (2, 3)" in page.text
    assert len(page.images()) == 4


def test_tied_frozen_and_buffered_tensors_are_told_apart():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad = False
    model.register_buffer("seen", nbt.zeros(5))
    found = text(model)
    assert found.startswith("Sequential 8 parameters 2 frozen")
    for words in ("weight the same as 0.weight", "bias (2,) frozen", "seen (5,) buffer"):
        assert words in found


def test_a_module_shows_the_norm_of_each_gradient():
    model = nn.Linear(2, 1)
    with nbt.record():
        loss = model(nbt.tensor([[1.0, 2.0]])).sum()
    loss.backward()
    assert {"∇ 2.24", "∇ 1"} <= set(Markup(tree_html(model)).words)


def test_a_large_model_starts_folded_and_counts_what_it_does_not_show():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(150)))
    assert not any(folds(model))
    assert text(model).startswith("Sequential 900 parameters")
    assert "rows not shown were not read" in text(model)
