"""Arrays of other libraries must get the card of the same values in NumPy."""

import subprocess
import sys
from dataclasses import replace

import counted_cupy
import numpy as np
import pytest
from display.markup import Markup

import nbtensor as nbt
from nbtensor.core.tensor import wrap
from nbtensor.display.card import card_html, subject_of, summarise
from nbtensor.display.card.sources import (
    ArraySource,
    JaxSource,
    TorchSource,
    as_source,
    values_text,
)
from nbtensor.display.inspector import answer, inspect_arrays, panes_of
from nbtensor.display.tree import tree_html


def samples():
    random = np.random.default_rng(0)
    # Eighths are exact in every float dtype, so no library rounds them its own way.
    noise = (np.round(random.normal(size=(150, 260)) * 8) / 8).astype("float32")
    bad, outlier = noise.copy(), noise.copy()
    bad[100, 7], bad[120, 9], outlier[3, 4] = np.nan, -np.inf, 512
    return {
        "small": noise[:3, :2],
        "scalar": noise[0, 0, ...],
        "bad": bad,
        "outlier": outlier,
        "line": bad.ravel(),
        "offset": noise + 100,
        "bool": noise > 0,
        "int": (noise * 100).astype("int32"),
        "complex": (noise * (3 + 4j)).astype("complex64"),
        "images": random.integers(0, 256, (5, 3, 16, 16), "uint8"),
    }


SAMPLES = samples()


def words(source, like):
    card = replace(subject_of(like), source=source).card()
    return Markup(card_html(card)).text


def text(array):
    return Markup(card_html(subject_of(array).card())).text


def assert_same_tiles(source, array):
    if array.ndim == 2:
        for block, extremes in (([1, 1], False), ([4, 8], False), ([4, 8], True)):
            question = {"ask": "tile", "pane": 0, "down": 1, "across": 0, "index": [0, 0]}
            question |= {"block": block, "place": [0, 0], "extremes": extremes}
            ours, (flags, *layers) = answer([source], question)
            expected, (expected_flags, *expected_layers) = answer([ArraySource(array)], question)
            assert (ours, flags) == (expected, expected_flags)
            for layer, other in zip(layers, expected_layers, strict=True):
                np.testing.assert_allclose(np.frombuffer(layer), np.frombuffer(other), 1e-5)


@pytest.fixture
def cupy(monkeypatch):
    with counted_cupy.installed(monkeypatch) as module:
        yield module


@pytest.mark.parametrize("name", SAMPLES)
def test_cupy_gives_the_same_card_and_tiles(cupy, name):
    array = SAMPLES[name]
    source = subject_of(cupy.ndarray(array)).source
    assert words(source, array) == text(array)
    assert_same_tiles(source, array)


@pytest.mark.parametrize("shape", [(2048, 4096), (2**23,), (128, 1, 256, 256)])
@pytest.mark.parametrize("kind", ["cupy", "tensor", "pair"])
def test_only_the_summary_of_a_gpu_array_is_copied(shell, cupy, shape, kind):
    array = cupy.ndarray(np.random.default_rng(0).random(shape, "float32"))
    nbt.load_ipython_extension(shell)
    value = nbt.show(array, array) if kind == "pair" else wrap(array) if kind == "tensor" else array
    bundle = shell.display_formatter.format(value)[0]
    assert "gpu(1)" in bundle["text/html"]
    assert "8,388,608" in bundle["text/html"]
    assert str(shape) in bundle["text/plain"]
    assert 0 < cupy.ndarray.copied < array.nbytes / 100


def test_a_gpu_array_is_compared_with_one_on_the_host(cupy):
    array = SAMPLES["bad"]
    subjects = [subject_of(cupy.ndarray(array)), subject_of(array + 1)]
    assert "38,998 of 39,000 differ. The largest difference is 1," in inspect_arrays(subjects).text
    reply = answer(panes_of(subjects), {"ask": "values", "index": [100, 7]})[0]
    assert reply["texts"] == ["NaN", "NaN", "0.0"]


@pytest.mark.parametrize("shape", [(5,), (2000,), (7, 500), (40, 2, 6, 30)])
def test_text_from_the_corners_is_numpys(cupy, shape):
    array = np.random.default_rng(0).normal(size=shape)
    expected = np.array2string(array, precision=4)
    assert values_text(as_source(cupy.ndarray(array)), precision=4) == expected


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.pytorch
def test_pytorch_gives_the_same_card_read_by_numpy_or_by_itself(name):
    torch = pytest.importorskip("torch")
    array = SAMPLES[name]
    tensor = torch.from_numpy(array)
    for source in (subject_of(tensor).source, TorchSource(tensor)):
        assert words(source, array) == text(array)
        assert_same_tiles(source, array)


@pytest.mark.parametrize("name", SAMPLES)
def test_jax_gives_the_same_card_read_by_numpy_or_by_itself(name):
    jnp = pytest.importorskip("jax.numpy")
    array = SAMPLES[name]
    for source in (subject_of(jnp.asarray(array)).source, JaxSource(jnp.asarray(array))):
        assert words(source, array) == text(array)
        assert_same_tiles(source, array)


@pytest.mark.parametrize("name", ["small", "bad", "line"])
@pytest.mark.parametrize(
    "library", [pytest.param("torch", marks=pytest.mark.pytorch), "jax.numpy", "ml_dtypes"]
)
def test_bfloat16(library, name):
    module, array = pytest.importorskip(library), SAMPLES[name]
    if library == "torch":
        narrow = module.from_numpy(array).to(module.bfloat16)
    else:
        narrow = getattr(module, "asarray", np.asarray)(array, module.bfloat16)
    assert subject_of(narrow).dtype == "bfloat16"
    assert words(subject_of(narrow).source, array) == text(array)
    assert "Comparison: all" in repr(nbt.show(narrow, array))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("size", [4, 400])
def test_narrower_dtypes(dtype, size):
    array = np.resize([0, 1, 2, 5], size).astype(getattr(pytest.importorskip("ml_dtypes"), dtype))
    found = summarise(array).statistics
    assert (found.low, found.high, found.mean, found.zeros) == (0, 5, 2, size // 4)


@pytest.mark.pytorch
def test_pytorch_gradients_views_and_tensors_without_values():
    torch = pytest.importorskip("torch")
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    assert "owner grad" in text(w) and "none until" in text(w)
    assert "view recorded" in text(w[:1])
    (7 * w * w).sum().backward()
    assert "gradient 0 1 14 28" in text(w)
    assert "1.00−2.00j" in text(torch.tensor([1 + 2j]).conj())
    assert "meta symbolic" in text(torch.empty(3, device="meta"))
    assert subject_of(torch.eye(3).to_sparse()) is None
    with pytest.raises(TypeError, match="dense"):
        nbt.show(torch.eye(3).to_sparse())


@pytest.mark.pytorch
def test_a_pytorch_module_is_a_tree():
    nn = pytest.importorskip("torch").nn
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.LazyLinear(2))
    found = Markup(tree_html(model)).text
    assert found.startswith("Sequential 21 parameters float32 cpu 84 B")
    assert "weight (3, 4)" in found and "running_mean (3,) buffer" in found


def test_a_deleted_jax_array_keeps_its_text():
    array = pytest.importorskip("jax.numpy").ones(3)
    array.delete()
    assert subject_of(array) is None


@pytest.mark.parametrize("library", [pytest.param("torch", marks=pytest.mark.pytorch), "jax.numpy"])
def test_the_extension_draws_and_then_forgets_a_library(shell, library):
    array = pytest.importorskip(library).ones(3)
    before = shell.display_formatter.format(array)[0]
    nbt.load_ipython_extension(shell)
    assert "nbt-card" in shell.display_formatter.format(array)[0]["text/html"]
    nbt.unload_ipython_extension(shell)
    assert shell.display_formatter.format(array)[0] == before


def test_no_library_is_imported(tmp_path):
    for name in ("cupy", "jax", "jaxlib", "ml_dtypes", "torch"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import numpy as np, nbtensor as nbt
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(ipython_dir={str(tmp_path)!r})
nbt.load_ipython_extension(shell)
for value in (np.eye(99), [np.eye(2), 1], nbt.nn.Linear(2, 2), nbt.show(np.eye(2))):
    assert "text/html" in shell.display_formatter.format(value)[0]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
