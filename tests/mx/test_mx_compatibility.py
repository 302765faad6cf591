import pickle
import sys

import numpy as np
import pytest
from IPython import display
from matplotlib_inline import backend_inline

import nbtensor as nbt
from nbtensor import mx
from nbtensor.mx import importing, nd


def test_one_element_converts_to_a_number_as_before_numpy_2_4():
    total = nd.array([[1, 4]]).sum().asnumpy()
    assert "%f %d" % (total, total / 2) == "5.000000 2"  # noqa: UP031
    assert float(nd.ones((1, 1)).asnumpy()) == 1
    with pytest.raises(TypeError):
        float(total.repeat(2))


def test_otherwise_it_is_a_plain_array():
    one = nd.array([2.5]).asnumpy()
    assert (repr(one), str(one)) == ("array([2.5], dtype=float32)", "[2.5]")
    assert {type(x) for x in (one[0], one.sum(), one.mean(), one.max(), one @ one)} == {np.float32}
    assert type(one + np.ones(2)) is type(pickle.loads(pickle.dumps(one))) is np.ndarray
    assert type((nbt.asarray(one) * one).numpy()) is type(nd.ones(2).asnumpy()) is np.ndarray
    same = one
    one += 1
    assert same.tolist() == one.tolist() == [3.5]


def test_ipython_gets_its_figure_formats_back(monkeypatch):
    monkeypatch.setitem(vars(display), "set_matplotlib_formats", None)
    del display.set_matplotlib_formats
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, importing._ALIASES])
    chosen = []
    monkeypatch.setattr(backend_inline, "set_matplotlib_formats", chosen.append)
    mx.install()
    display.set_matplotlib_formats("svg")
    assert chosen == ["svg"]
