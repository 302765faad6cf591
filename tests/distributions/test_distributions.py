"""Sampling, edge cases and compiling. tests/nn compares the formulas with PyTorch's."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    MultivariateNormal,
    Normal,
    Uniform,
    kl_divergence,
)

A, B = nbt.tensor([[0.2, 0.5], [0.7, 0.1], [0.4, 0.9]]), nbt.tensor([0.5, 0.3])
MAKERS = {
    "Normal": lambda a: Normal(a, 1 + a * a),
    "Uniform": lambda a: Uniform(-1 / a, 1 / a.sum(-1, keepdims=True)),
    "Multivariate": lambda a: MultivariateNormal(a, a[..., None] * a[..., None, :] + nbt.eye(2)),
    "Bernoulli": Bernoulli,
    "Categorical": lambda a: Categorical(logits=3 * a),
}
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@pytest.fixture(autouse=True)
def seeded():
    nbt.random.seed(0)


@each_kind
def test_samples_follow_the_formulas(make):
    p, q = make(A), make(B / 10 if make is MAKERS["Uniform"] else B)
    x = p.sample((200, 100))
    assert x.shape == (200, 100, *p.batch_shape, *p.event_shape)
    assert_allclose(-p.log_prob(x).mean((0, 1)), p.entropy(), atol=0.03)
    assert_allclose((p.log_prob(x) - q.log_prob(x)).mean((0, 1)), kl_divergence(p, q), atol=0.03)
    if isinstance(p, Categorical):
        assert_allclose(nbt.one_hot(x, 2).mean((0, 1)), p.probs, atol=0.01)
    else:
        assert_allclose(x.mean((0, 1)), p.mean, atol=0.04)
        assert_allclose(x.var((0, 1)), p.variance, 0.05)


@each_kind
def test_only_rsample_has_a_gradient(make):
    p = make(nn.Parameter(A))
    with nbt.record():
        assert not p.sample().requires_grad
    if p.has_rsample:
        assert nbt.gradcheck(lambda a: make(a).rsample(2), A)
    else:
        with pytest.raises(nbt.GradientError, match=r"log_prob\(sample\)"):
            p.rsample()


@each_kind
def test_compiled_code_gives_the_same_numbers(make):
    other = make(B / 10)  # made outside

    def loss(a):
        p = make(a)
        x = p.rsample(4) if p.has_rsample else p.sample(4)
        return (p.log_prob(x) + p.entropy() + kl_divergence(p, other)).sum() + x.sum()

    eager, found = nbt.value_and_grad(loss), []
    compiled = nbt.jit(eager, strict=True)
    for function in (eager, compiled):
        nbt.random.seed(1)
        found.append([part for _ in range(2) for part in function(A)])
    for ours, expected in zip(*found, strict=True):
        assert_allclose(ours, expected, 1e-4, 1e-4)


def test_one_that_is_made_of_parameters_follows_them_under_fit():
    loc, root = nn.Parameter([0.0, 0.0]), nn.Parameter(nbt.eye(2))
    p = MultivariateNormal(loc, scale_tril=root)
    X = MultivariateNormal([1.0, -1.0], [[1.0, 0.6], [0.6, 2.0]]).sample(200)
    run = nbt.fit(
        lambda x: -p.log_prob(x).mean(),
        X,
        optimizer=optim.SGD([loc, root], 0.2),
        steps=150,
        batch_size=None,
        compile=True,
    )
    assert run.backend == "llvm" and root[0, 1] == 0
    assert_allclose(p.mean, X.mean(0), atol=1e-3)
    assert_allclose(p.covariance_matrix, np.cov(X.numpy().T, ddof=0), atol=1e-3)


def test_what_cannot_happen_counts_for_nothing():
    def loss(logits, probs):
        masked = Categorical(logits=nbt.where([True, False, True], logits, -math.inf))
        given, sure = Categorical(probs), Bernoulli(probs)
        assert not (masked.sample(200) == 1).any() and (sure.sample(200) == probs).all()
        assert masked.log_prob(1) == sure.log_prob(1)[0] == -math.inf
        assert kl_divergence(masked, given) == math.inf
        entropies = masked.entropy() + given.entropy() + sure.entropy().sum()
        return entropies + kl_divergence(given, masked) + sure.log_prob(probs.detach()).sum()

    value, gradients = nbt.value_and_grad(loss, (0, 1))(nbt.zeros(3), nbt.tensor([0.0, 0, 1]))
    assert value.item() == pytest.approx(2 * math.log(2))
    assert all(nbt.isfinite(g).all() for g in gradients)
    assert Bernoulli(logits=[-200.0, math.inf]).log_prob(1).tolist() == [-200, 0]
    assert Uniform(0, 2).log_prob([-1, 2, 3]).exp().tolist() == [0, 0.5, 0]
    assert kl_divergence(Uniform(0, 2), Uniform(0, 1)) == math.inf
    assert kl_divergence(Normal(0, 1), Uniform(0, 1)) == math.inf


def test_plain_numbers_take_the_precision_of_what_they_meet():
    x = nbt.tensor(0.1, "float64")
    assert Normal(0.1, 0.3).log_prob(x).item() == pytest.approx(
        -math.log(0.3 * math.tau**0.5), 1e-14
    )
    assert kl_divergence(Normal(x, 0.3), Normal(0.1, 0.3)) == 0
    assert Normal(0, 1).log_prob(np.zeros(2)).dtype == Normal(0, 1).sample().dtype == nbt.float32
    assert repr(Normal(A, 2)) == "Normal(loc: (3, 2), scale=2)"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Normal(0, -1), ValueError, "scale is -1"),
        (lambda: Normal(0, [1, 0]), ValueError, "scale holds 0"),
        (lambda: Normal(A, [1, 2, 3]), nbt.ShapeError, r"\(3, 2\) and \(3,\)"),
        (lambda: Normal(1j, 1), nbt.DTypeError, "complex64"),
        (lambda: Normal(A, 1).log_prob([1, 2, 3]), nbt.ShapeError, "Normal.log_prob"),
        (lambda: Uniform([0, 3], 2), ValueError, "high holds 2. It must be above low"),
        (lambda: Bernoulli([0.5, 1.5]), ValueError, "probs holds 1.5.*logits="),
        (lambda: Bernoulli(0.5, 0.0), ValueError, "got probs and logits"),
        (lambda: Bernoulli(0.5).log_prob(-1), ValueError, "the value holds -1"),
        (lambda: Categorical(), ValueError, "got none of probs, logits"),
        (lambda: Categorical(0.5), nbt.ShapeError, "classes"),
        (lambda: Categorical([0, 0]), ValueError, "not all 0"),
        (lambda: Categorical(logits=[-math.inf]), ValueError, "must be finite"),
        (lambda: Categorical(A).log_prob([0, 1, 2]), nbt.LabelError, "0 to 2.*from 0 to 1"),
        (lambda: Categorical(A).log_prob(-1), nbt.LabelError, "from -1"),
        (lambda: MultivariateNormal(B, B), nbt.ShapeError, "use Normal"),
        (lambda: MultivariateNormal(B, A[:2]), ValueError, "symmetric"),
        (lambda: MultivariateNormal(B, scale_tril=A[:2]), ValueError, "scale_tril holds 0.5"),
        (lambda: MultivariateNormal(B, -nbt.eye(2)).sample(), ValueError, "positive definite"),
        (lambda: MultivariateNormal(B, nbt.eye(2)).log_prob(A[:, :1]), nbt.ShapeError, "last axis"),
        (lambda: kl_divergence(Categorical(B), Categorical([1])), nbt.ShapeError, "2 classes"),
        (lambda: kl_divergence(Normal(0, 1), Bernoulli(B)), NotImplementedError, "Estimate"),
        (lambda: kl_divergence(Distribution(), Normal(0, 1)), NotImplementedError, "Estimate"),
        (lambda: kl_divergence(A, B), TypeError, "nn.kl_div"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x: Normal(0, x).sample(), -0.5),
        (nbt.grad(lambda x: Normal(0, x).log_prob(1)), 0),
        (lambda x: Bernoulli(0.5).log_prob(x), 2),
        (lambda x: Categorical(x).sample(), -0.5),
        (lambda x: Categorical(logits=x).sample(), np.nan),
        (nbt.random.bernoulli, 2),
        (nbt.random.categorical, np.nan),
    ],
)
def test_traced_code_raises_as_eager_code_does(function, bad):
    good, bad = nbt.tensor([0.5, 0.5]), nbt.tensor([0.5, bad])
    with pytest.raises(ValueError) as eager:
        function(bad)
    compiled = nbt.jit(function, strict=True)
    compiled(good)
    with pytest.raises(ValueError) as native:
        compiled(bad)
    assert str(native.value) == str(eager.value)
    with pytest.raises(ValueError, match=str(eager.value).split(":")[0]):
        nbt.vmap(function)(nbt.stack([good, bad]))


def test_a_column_against_a_vector_is_reported():
    with nbt.record(), pytest.warns(nbt.ShapeWarning, match="every sample with every other"):
        Normal(A[:, :1], 1).log_prob(A.sum(1))
