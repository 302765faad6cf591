import pytest

import nbtensor as nbt
from nbtensor import nn


@pytest.mark.parametrize("keep", [False, True])
def test_a_graph_on_two_devices_is_badged_and_steps_and_its_nan_is_found(gpu, keep):
    pytest.importorskip("pygraphviz")
    w, layer = nn.Parameter(nbt.ones((10, 4))), nn.Linear(4, 4, device=gpu)
    with nbt.record(keep=keep):
        h = layer(w.to(gpu))
        y = (nbt.sqrt(h * 0) + h * h + h[0]).sum()
    for _ in range(2):
        view = nbt.show_graph(y, depth=1)
        assert f">{gpu}</text>" in view.svg() and ">cpu</text>" in view.svg()
        assert "came from sqrt, in the backward pass" in repr(view)
        assert view.html()  # which works out every step and card
        fault = nbt.find_nan(y)
        assert (fault.op, fault.inputs[0].device) == ("sqrt", gpu)
        if w.grad is None:
            y.backward()
