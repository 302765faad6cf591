"""What the comparison with PyTorch leaves out: extremes, randomness, odd sizes and bad input."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtensor as nbt
from nbtensor import nn
from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import symbol, symbolic
from nbtensor.ops import convolution

pytestmark = pytest.mark.filterwarnings("error")
zeros = nbt.zeros


def gelu_tanh(x):
    return nn.gelu(x, "tanh")


@pytest.mark.parametrize("far", [200.0, 1000.0, 3e38, np.inf])
@pytest.mark.parametrize(
    ("function", "ends", "slopes"),
    [
        (nn.sigmoid, (0, 1), [0, 0]),
        (nbt.tanh, (-1, 1), [0, 0]),
        (nn.elu, (-1, None), [0, 1]),
        *[(f, (0, None), [0, 1]) for f in (nn.gelu, gelu_tanh, nn.silu, nn.mish, nn.softplus)],
    ],
)
def test_activations_do_not_overflow(function, ends, slopes, far):
    x = nbt.tensor([-far, far])
    expected = [far if end is None else end for end in ends]
    np.testing.assert_allclose(function(x).numpy(), expected, 1e-6)
    assert nbt.grad(function)(x).tolist() == slopes
    assert nbt.grad(nbt.grad(function))(x).tolist() == [0, 0]


@pytest.mark.parametrize(
    "function", [nn.relu, nn.relu6, nn.elu, nn.gelu, nn.silu, nn.mish, nn.logsigmoid]
)
def test_activations_pass_nan_on(function):
    assert np.isnan(function(np.nan).item())


def test_softmax_of_large_scores_and_along_the_last_axis():
    z = nbt.tensor([500.0, 0.0])
    assert (nn.softmax(z).tolist(), nn.log_softmax(z).tolist()) == ([1, 0], [0, -500])
    assert (nn.Softmax()(zeros((2, 1, 4))) == 0.25).all()


def test_a_closed_relu_stops_an_infinite_gradient():
    assert nbt.grad(lambda x: nbt.sqrt(nn.relu(x)))([-1.0, 4.0]).tolist() == [0, 0.25]


def test_dropout_keeps_the_mean_and_backward_uses_the_same_mask():
    x = nbt.ones(10_000)
    x.attach_grad()
    with nbt.record():
        y, other = nn.dropout(x, 0.2), nn.dropout(x, 0.2)
    y.backward()
    assert set(y.tolist()) == {0, 1.25}
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert x.grad.tolist() == y.tolist() != other.tolist()
    assert not nn.dropout(x, 1, training=True).any()


def test_dropout2d_drops_whole_channels():
    y = nn.Dropout2d().train()(nbt.ones((4, 8, 2, 3))).numpy()
    assert (y == y[..., :1, :1]).all()
    assert set(y.ravel()) == {0, 2}


@pytest.mark.parametrize(
    ("layer", "count"),
    [(nn.LSTM(3, 8, 2, dropout=0.5), 1), (nn.MultiheadAttention(3, 1, dropout=0.5), 3)],
)
def test_dropout_inside_a_layer_is_for_training_only(layer, count):
    inputs = [nbt.random.normal(shape=(5, 2, 3))] * count
    assert layer(*inputs)[0].tolist() == layer(*inputs)[0].tolist()
    with nbt.train_mode():
        assert layer(*inputs)[0].tolist() != layer(*inputs)[0].tolist()


@settings(max_examples=40)
@given(data=st.data())
def test_convolution_is_the_same_in_bands_and_transposing_is_its_adjoint(data):
    pair = st.tuples(st.integers(1, 3), st.integers(1, 3))
    kernel, stride, dilation, padding = (data.draw(pair) for _ in range(4))
    groups, batch = data.draw(pair)
    x = nbt.random.normal(shape=(batch, 2 * groups, 7, 8), dtype="float64")
    w = nbt.random.normal(shape=(3 * groups, 2, *kernel), dtype="float64")

    def conv(x, w):
        return nn.conv2d(x, w, None, stride, padding, dilation, groups)

    whole = conv(x, w)
    head = nbt.random.normal(shape=whole.shape, dtype="float64")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_CPU_BAND", data.draw(st.integers(1, 1000)))
        np.testing.assert_allclose(conv(x, w).numpy(), whole.numpy(), atol=1e-12)
        g_x, g_w = nbt.grad(lambda x, w: conv(x, w) * head, (0, 1))(x, w)
    total = pytest.approx((whole * head).sum().item())
    assert ((g_x * x).sum().item(), (g_w * w).sum().item()) == (total, total)


def test_nan_wins_a_pool_and_stays_in_its_window():
    x = nbt.tensor([[1.0, np.nan, 3.0, 2.0]])
    np.testing.assert_array_equal(nn.max_pool1d(x, 2).numpy(), [[np.nan, 3]])
    np.testing.assert_array_equal(nn.avg_pool1d(x, 2).numpy(), [[np.nan, 2.5]])
    assert nbt.grad(nn.max_pool1d)(x, 2).tolist() == [[0, 1, 1, 0]]


def test_a_window_of_many_places_has_one_winner():
    gradient = nbt.grad(nn.adaptive_max_pool2d)(nbt.ones((1, 20, 20)), 1)
    assert (gradient.sum().item(), gradient[0, 0, 0].item()) == (1, 1)


SHAPES = [
    (nn.Conv2d(2, 3, 3, 2), (2, 5, 5), (3, 2, 2)),
    (nn.ConvTranspose2d(2, 3, 2, 2), (2, 2, 2), (3, 4, 4)),
    (nn.MaxPool2d(2), (2, 4, 4), (2, 2, 2)),
    (nn.AdaptiveAvgPool1d(2), (2, 5), (2, 2)),
    (nn.Flatten(), (2, 3), (6,)),
    (nn.GroupNorm(2, 4), (4, 3), (4, 3)),
    (nn.GLU(), (6,), (3,)),
    (nn.Sequential(nn.LSTM(3, 2, batch_first=True), lambda out: out[0]), (4, 3), (4, 2)),
    (nn.TransformerEncoderLayer(4, 2, 3, batch_first=True), (3, 4), (3, 4)),
]


@pytest.mark.parametrize(("layer", "sample", "result"), SHAPES)
def test_a_batch_may_be_empty(layer, sample, result):
    with nbt.record():
        x = nn.Parameter(zeros((0, *sample)))
        y = layer(x)
    y.backward()
    assert (y.shape, x.grad.shape) == ((0, *result), x.shape)


@pytest.mark.parametrize(("layer", "sample", "result"), [*SHAPES, (nn.BatchNorm1d(3), (3,), (3,))])
def test_a_batch_may_have_a_symbolic_size(layer, sample, result):
    trace, batch = Trace(), symbol("batch")
    with Switch(trace=trace), nbt.record():
        x = symbolic(trace.input((batch, *sample), nbt.float32))
        x.attach_grad()
        y = layer(x)
        y.backward()
        assert (y.shape, x.grad.shape) == ((batch, *result), x.shape)


@pytest.mark.parametrize("layer", [nn.LayerNorm(2), nn.BatchNorm1d(2).train()])
def test_normalising_half_floats_does_not_overflow(layer):
    y = layer.to("float16")(nbt.tensor([[300, -300], [-300, 300]], "float16"))
    assert (y.dtype, y.tolist()) == (nbt.float16, [[1, -1], [-1, 1]])


def test_running_statistics_are_written_in_place_with_no_graph():
    layer, x = nn.BatchNorm1d(1, momentum=0.5), nn.Parameter([[1.0], [3.0]])
    mean = layer.running_mean
    with nbt.record():
        layer(x)
    layer(x * 100)
    assert layer.running_mean is mean
    assert not mean.requires_grad
    assert [b.item() for b in layer.buffers()] == [1, 1.5, 1]


def test_padding_after_a_length_changes_nothing_even_if_it_is_nan():
    layer, x = nn.GRU(2, 3, bidirectional=True), nbt.random.normal(shape=(4, 1, 2))
    x[2:] = np.nan
    with nbt.record():
        out, h = layer(x, lengths=[2])
    out.backward()
    np.testing.assert_allclose(h.numpy(), layer(x[:2])[1].numpy(), 1e-6)
    assert not out[2:].any()
    assert all(nbt.isfinite(p.grad).all() for p in layer.parameters())


def test_the_gradient_of_an_lstm_holds_to_third_order():
    layer, x = nn.LSTM(1, 2, dtype="float64"), nbt.random.normal(shape=(3, 1), dtype="float64")
    second = nbt.grad(nbt.grad(lambda scale: layer(scale * x)[0]))
    above, below = (second(nbt.tensor(1 + h, "float64")).item() for h in (1e-5, -1e-5))
    third = nbt.grad(second)(nbt.tensor(1.0, "float64")).item()
    assert third == pytest.approx((above - below) / 2e-5, 1e-6)


def test_a_causal_layer_does_not_see_the_future():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8), nbt.random.normal(shape=(5, 4))
    gradient = nbt.grad(lambda x: layer(x, is_causal=True)[2, 0])(x)
    assert gradient.any(1).tolist() == [True, True, True, False, False]


def test_a_sequence_that_is_all_padding_attends_to_nothing():
    layer, x = nn.MultiheadAttention(2, 1), nbt.ones((3, 2))
    out, weights = layer(x, x, x, key_padding_mask=[True] * 3)
    assert not out.any()
    assert not weights.any()


def test_the_padding_row_of_an_embedding_starts_at_zero():
    assert nn.Embedding(3, 2, padding_idx=1).weight.any(1).tolist() == [True, False, True]


def attend(**masks):
    return nn.MultiheadAttention(4, 2)(*[zeros((3, 2, 4))] * 3, **masks)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.Linear(6, 2)(zeros((5, 2, 3))), nbt.ShapeError, "nn.Flatten"),
        (lambda: nn.Linear(1, 2)(zeros(5)), nbt.ShapeError, r"reshape\(-1, 1\)"),
        (lambda: nn.Dropout(1.5), ValueError, "1.5"),
        (lambda: nn.Conv2d(3, 2, 1)(zeros((1, 8, 8, 3))), nbt.ShapeError, "transpose"),
        (lambda: nn.Conv2d(1, 2, 1)(zeros((8, 8))), nbt.ShapeError, r"\(8, 8\)"),
        (lambda: nn.Conv2d(1, 2, 5)(zeros((1, 4, 9))), nbt.ShapeError, "does not fit"),
        (lambda: nn.Conv2d(3, 4, 1, groups=2), ValueError, "groups is 2"),
        (lambda: nn.Conv2d(1, 1, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda: nn.Conv1d(1, 1, 3, stride=0), ValueError, "stride is 0"),
        (lambda: nn.Conv2d(1, 1, 3, padding=-1), ValueError, "padding is -1"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), ValueError, "stride of 1"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode="edge"), ValueError, "replicate"),
        (lambda: nn.conv1d(zeros((1, 4)), zeros((2, 1, 1)), zeros(3)), nbt.ShapeError, "bias"),
        (lambda: nn.ConvTranspose1d(1, 1, 2, 2, 0, 2)(zeros((1, 3))), ValueError, "below the"),
        (lambda: nn.ConvTranspose1d(1, 1, 2, 1, 3)(zeros((1, 3))), nbt.ShapeError, "Pad less"),
        (lambda: nn.MaxPool2d(2, padding=2), ValueError, "half the kernel"),
        (lambda: nn.AvgPool2d(2)(zeros((3, 1, 1))), nbt.ShapeError, "does not fit"),
        (lambda: nn.AdaptiveAvgPool2d(0)(zeros((3, 1, 1))), ValueError, "output_size is 0"),
        (lambda: nn.BatchNorm1d(3).train()(zeros((1, 3))), nbt.ShapeError, "larger batches"),
        (lambda: nn.BatchNorm1d(3).train()(zeros((2, 1))), nbt.ShapeError, r"\(2, 1\)"),
        (lambda: nn.BatchNorm2d(3)(zeros((2, 3))), nbt.ShapeError, "BatchNorm1d"),
        (lambda: nn.LayerNorm(3)(zeros((3, 1))), nbt.ShapeError, "must end with"),
        (lambda: nn.GroupNorm(2, 4)(zeros((3, 2))), nbt.ShapeError, "as many as"),
        (lambda: nn.Embedding(3, 2)([0, 3]), IndexError, "id 3 .* 3 rows"),
        (lambda: nn.Embedding(3, 2)([-1]), IndexError, "id -1"),
        (lambda: nn.Embedding(3, 2)([0.5]), nbt.DTypeError, "astype"),
        (lambda: nn.LSTM(3, 2)(zeros((5, 4), "int64")), nbt.ShapeError, "Embedding"),
        (lambda: nn.LSTM(3, 2)(zeros((5, 3)), zeros((1, 2))), nbt.ShapeError, "a pair"),
        (lambda: nn.GRU(3, 2)(zeros((5, 4, 3)), zeros((4, 2))), nbt.ShapeError, r"\(1, 4, 2\)"),
        (lambda: nn.GRU(3, 2)(zeros((0, 3))), nbt.ShapeError, "no steps"),
        (lambda: nn.GRU(3, 2)(zeros((5, 2, 3)), lengths=[0, 2]), nbt.ShapeError, "1 to 5"),
        (lambda: nn.GRU(3, 2)(zeros((5, 2, 3)), lengths=[6, 2]), nbt.ShapeError, "1 to 5"),
        (lambda: nn.GRU(3, 2)(zeros((5, 2, 3)), lengths=[2]), nbt.ShapeError, "2 sequences"),
        (lambda: nn.RNN(3, 2, nonlinearity="elu"), ValueError, "'relu'"),
        (lambda: nn.MultiheadAttention(5, 2), ValueError, "multiple"),
        (lambda: attend(key_padding_mask=zeros((3, 2))), nbt.ShapeError, r"pass \(2, 3\)"),
        (lambda: attend(attn_mask=zeros((3, 3), "int64")), nbt.DTypeError, "booleans"),
        (lambda: nn.glu(zeros(3)), nbt.ShapeError, "odd"),
        (lambda: nn.PReLU(3)(zeros((3, 2))), nbt.ShapeError, "each channel"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_one_number_is_printed_for_all_axes_only_where_it_means_them_all():
    layers = nn.LayerNorm((4, 4)), nn.LayerNorm(4), nn.Conv2d(1, 2, (3, 3))
    assert list(map(repr, layers)) == ["LayerNorm((4, 4))", "LayerNorm(4)", "Conv2d(1, 2, 3)"]
