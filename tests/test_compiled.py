"""The compiled path against autograd: every operation, random graphs, and Pyro's distributions."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from cases import SILENT, linear, seeded, target_of

from ppl_mlp.backends.compiled.kernel import CompiledKernel
from ppl_mlp.backends.native.calls import evaluate
from ppl_mlp.backends.native.runner import KernelRunner
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.rows import Rows

WIDTH = 4
ORDER = torch.tensor([2, 0, 0, 3])

# Each maps tensors whose last dimension is WIDTH to another.
UNARY = (
    {
        name: getattr(torch, name)
        for name in (
            "abs",
            "asinh",
            "atan",
            "atanh",
            "ceil",
            "cos",
            "cosh",
            "erf",
            "erfc",
            "exp",
            "exp2",
            "expm1",
            "floor",
            "lgamma",
            "log",
            "log10",
            "log1p",
            "log2",
            "neg",
            "reciprocal",
            "relu",
            "round",
            "rsqrt",
            "sigmoid",
            "sign",
            "sin",
            "sinh",
            "sqrt",
            "square",
            "tan",
            "tanh",
            "trunc",
            "nan_to_num",
        )
    }
    | {
        name: getattr(F, name)
        for name in (
            "celu",
            "elu",
            "gelu",
            "hardtanh",
            "leaky_relu",
            "logsigmoid",
            "mish",
            "relu6",
            "selu",
            "silu",
            "softplus",
            "softsign",
            "hardswish",
        )
    }
    | {
        "gelu-tanh": lambda a: F.gelu(a, approximate="tanh"),
        "cube": lambda a: a**3,
        "power": lambda a: a**1.7,
        "inverse square": lambda a: a**-2,
        "base": lambda a: 2**a,
        "rsub": lambda a: 1.5 - a,
        "clamp": lambda a: a.clamp(-0.5, 0.8),
        "remainder": lambda a: a % 0.7,
    }
)
BINARY = {
    "add": lambda a, b: torch.add(a, b, alpha=0.5),
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "pow": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "hypot": torch.hypot,
    "logaddexp": torch.logaddexp,
    "xlogy": torch.xlogy,
    "where": lambda a, b: torch.where((a > b) & ~(b >= 1) | (a <= -1), a, 2 * b),
    "masked_fill": lambda a, b: (a + b).masked_fill(b < 0, 0.3),
}


def in_place(a, b):
    result = (a + b).clone()
    result[..., 1:3] *= b[..., :2]
    result[..., 0] = 0.5
    return result.tanh_()


def lookup(a, b):
    return (a + b).gather(-1, (2 * (a + b).tanh().abs()).nan_to_num().long())


STRUCTURED = {
    "softmax": lambda a, b: (a + b).softmax(-1),
    "log_softmax": lambda a, b: (a + b).log_softmax(-1),
    "logsumexp": lambda a, b: b + a.logsumexp(-1, True),
    "layer_norm": lambda a, b: F.layer_norm(a, (WIDTH,)) * b,
    "rms_norm": lambda a, b: F.rms_norm(a, (WIDTH,), eps=1e-3) * b,
    "normalize": lambda a, b: F.normalize(a, dim=-1) + b,
    "sum and mean": lambda a, b: a.sum(-1, True) - b + b.mean(-1, True),
    "std": lambda a, b: a.std(-1, keepdim=True) + b,
    "prod": lambda a, b: a.prod(-1, True) + b,
    "max": lambda a, b: a.max(-1, True).values + b.amin(-1, True) + b,
    "cumsum": lambda a, b: a.cumsum(-1) + b.cumprod(-1),
    "cat": lambda a, b: torch.cat([(a + b)[..., ::2], (a * b)[..., 1::2]], -1),
    "rearranged": lambda a, b: a.flip(-1) + b.roll(1, -1) + F.pad(a[..., 1:], (1, 0), value=0.5),
    "indexed": lambda a, b: a[..., ORDER] + b.index_select(-1, ORDER),
    "gather": lookup,
    "one_hot": lambda a, b: F.one_hot(a.argmax(-1), WIDTH) * b,
    "attention": lambda a, b: ((a[..., None] @ b[..., None, :]).tanh() @ b[..., None])[..., 0],
    "einsum": lambda a, b: torch.einsum("...i,...j->...j", a, b),
    "in place": in_place,
    "detach": lambda a, b: a.detach() * b,
}
OPERATIONS = {name: lambda a, b, f=f: f(a) for name, f in UNARY.items()} | BINARY | STRUCTURED


def both_ways(densities, position, batch):
    """Return the value and the gradient by the tape, and by autograd."""
    kernel, found = CompiledKernel(densities, position, batch), torch.empty_like(position)
    runner = KernelRunner(kernel, position.dtype, SILENT)
    task = (kernel.pack(batch, runner.call), position.numpy(), found.numpy(), 0.5, 2.0)
    (value,) = runner.run(evaluate, [task], 0)
    log_prior, by_row = densities(position := position.clone().requires_grad_(), batch)
    expected = 0.5 * log_prior.double() + 2 * by_row.sum(dtype=torch.float64)
    return (value, found), (float(expected.detach()), *torch.autograd.grad(expected, position))


def assert_same(found, expected, tolerance):
    scale = max(1.0, float(expected[1].nan_to_num(0, 0, 0).abs().max()))
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance, atol=30 * tolerance)
    np.testing.assert_allclose(found[1], expected[1], rtol=tolerance, atol=tolerance * scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["single", "double"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_on_rows_and_on_shared_values(name, dtype):
    operation = OPERATIONS[name]

    def densities(position, batch):
        a, b, c, d = position.view(4, WIDTH)
        mixed = operation(a * batch.x[:, :WIDTH], b * batch.x[:, WIDTH:]) + operation(
            batch.x[:, :WIDTH], b
        )
        return (operation(c, d) * d).sum(), (mixed * c).sum(-1) * batch.y

    low = (
        0.1 if name in ("log", "log10", "log2", "sqrt", "rsqrt", "power", "pow", "xlogy") else -0.95
    )
    x, position = (
        (low + (0.95 - low) * torch.rand(shape, generator=seeded())).to(dtype)
        for shape in ((70, 2 * WIDTH), (4 * WIDTH,))
    )
    found, expected = both_ways(densities, position, Rows(x, x[:, 0].abs()))
    assert math.isfinite(expected[0])
    assert_same(found, expected, 2e-5 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("name", UNARY)
def test_infinities_and_nans_are_where_torch_has_them(name):
    edges = torch.tensor(
        [0, 1, -1, 20, -20, 88, 89.5, -87, -200, 3e30, -3e30, math.inf, -math.inf, math.nan]
    )

    def densities(position, batch):
        return 0 * position[-1], UNARY[name](position[0] + batch.x[:, 0])

    kernel = CompiledKernel(densities, torch.zeros(2), Rows(edges[:, None], edges))
    runner = KernelRunner(kernel, torch.float32, SILENT)
    for edge in edges:
        batch, gradient = Rows(edge.view(1, 1), edge.view(1)), np.empty(2, np.float32)
        task = (kernel.pack(batch, runner.call), np.zeros(2, np.float32), gradient, 1.0, 1.0)
        expected = UNARY[name](point := edge.clone().requires_grad_())
        wanted = torch.stack([expected.detach(), *torch.autograd.grad(expected, point)]).numpy()
        found = np.array([*runner.run(evaluate, [task], 0), gradient[0]], np.float32)
        np.testing.assert_array_equal(
            *(np.where(np.isfinite(v), 0, v) for v in (found, wanted)), f"at {edge}"
        )


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    rng = np.random.default_rng(seed)
    steps = [(rng.choice(list(OPERATIONS)), *rng.integers(1000, size=2)) for _ in range(8)]
    rows = int(rng.choice([1, 3, 64, 65, 700, 2500]))

    def densities(position, batch):
        matrix, table, (a, b) = (
            position[:16].view(4, 4),
            position[16:28].view(3, 4),
            position[28:].view(2, 4),
        )
        pool = [a, b, batch.x @ matrix, batch.x, F.embedding(batch.y, table)]
        for name, i, j in steps:
            # Squashed into (0.2, 0.8), every operation is finite and well conditioned.
            first, second = (0.5 + 0.3 * pool[k % len(pool)].tanh() for k in (i, j))
            pool.append(OPERATIONS[name](first, second - 0.1) @ matrix.T)
        shared = sum(each.sum() for each in pool if each.dim() == 1)
        return shared, sum(each.tanh().sum(-1) for each in pool if each.dim() == 2)

    generator = seeded(seed)
    x, y = torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)
    position = 0.5 * torch.randn(36, generator=generator)
    assert_same(*both_ways(densities, position, Rows(x, y)), 1e-4)


DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
]


def nonzero(b):
    return torch.where(b == 0, torch.ones_like(b), b)


def places(b):
    """Indices from -WIDTH on, which repeat."""
    return b.long() % (2 * WIDTH) - WIDTH


def assigned(a, b, accumulate=False):
    rows = torch.arange(len(a))[:, None]
    return a.clone().index_put_((rows, places(b)), b.to(a.dtype).flip(-1), accumulate)


def ones_at(a, b):
    z = torch.zeros_like(a)
    z[torch.arange(len(a))[:, None], places(b)] = 1
    return z


# Each maps two tensors of any dtypes, whose last dimension is WIDTH, to a third.
MIXING = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "add_": lambda a, b: a.clone().add_(b),
    "mul_": lambda a, b: a.clone().mul_(b),
    "scalars": lambda a, b: (3 - a * 7) * (b + True),
    "large": lambda a, b: (a.long() * 40_000_003 + b.long()) % 11,
    "neg": lambda a, b: (-a).abs() + b.sign(),
    "true_divide": lambda a, b: a / nonzero(b),
    "sevenths": lambda a, b: (a.long() * 7 / 7).long() + (b.long() / 10 == 0.3),
    "floor_divide": lambda a, b: a // nonzero(b),
    "floor_divide_": lambda a, b: a.clone().floor_divide_(-3),
    "tenths": lambda a, b: a.detach() // 0.1 - b.long() % 0.1,
    "trunc_divide": lambda a, b: torch.div(a, nonzero(b), rounding_mode="trunc"),
    "remainder": lambda a, b: a % nonzero(b),
    "remainder_": lambda a, b: a.clone().remainder_(-3),
    "fmod": lambda a, b: a.fmod(nonzero(b)),
    "pow": lambda a, b: a**2 + (a.long() % 4 - 2) ** (b.long() % 5 - 2),
    "round": lambda a, b: (a / 2).round() + b.round() + b.ceil() + a.trunc(),
    "compare": lambda a, b: (a > b) + (a >= 1) + (b == 2) * (a > -3),
    "logic": lambda a, b: ((a > 0) ^ (b < 1)) & True | torch.logical_xor(a, b),
    "maximum": lambda a, b: a.maximum(b).clamp(min=-2),
    "where": lambda a, b: torch.where(a > 0, a, b).masked_fill(b > 1, 2.5),
    "sum": lambda a, b: a.sum(-1, True) + b.sum(-1, True, dtype=a.dtype).expand_as(a),
    "cumsum": lambda a, b: a.cumsum(-1) - b.cumsum(-1, dtype=torch.int32),
    "prod": lambda a, b: (a > 0).cumprod(-1) + b.prod(-1, True, dtype=torch.int8),
    "any": lambda a, b: a.any(-1, True) + b.all(-1, True).expand_as(a),
    "argmin": lambda a, b: (a.argmin(-1, True) - b.argmax(-1, True)).expand_as(a),
    "cat": lambda a, b: torch.cat([a[..., :2], F.pad(b[..., 3:], (0, 1), value=1.5)], -1),
    "cast": lambda a, b: a.long().to(b.dtype),
    "copy_": lambda a, b: torch.empty_like(a).copy_(b.abs() if b.is_floating_point() else b),
    "scatter": lambda a, b: a.scatter(-1, places(b) % WIDTH, b.to(a.dtype).flip(-1)),
    "scatter_": lambda a, b: a.clone().scatter_(-1, places(b) % WIDTH, 1),
    "scatter_add": lambda a, b: a.scatter_add(-1, places(b) % WIDTH, a),
    "index_copy": lambda a, b: a.index_copy(-1, ORDER, b.to(a.dtype)).index_fill(-1, ORDER[1:3], 1),
    "index_add": lambda a, b: a.index_add(-1, ORDER, b.to(a.dtype)),
    "index_put_": assigned,
    "accumulated": lambda a, b: assigned(a, b, True),
    "setitem": ones_at,
}


def assert_mixes_as_torch(seed, names):
    """Each step takes operands of random dtypes, which depend on the data, the position or both."""
    rng, generator = np.random.default_rng(seed), seeded(seed)
    x, position = torch.randn(40, WIDTH, generator=generator), torch.randn(8, generator=generator)
    batch, steps = Rows(x, 1 + torch.rand(40, generator=generator)), []

    def densities(position, batch):
        a, b = position.view(2, WIDTH)
        pool = [4 * batch.x, 3 * a * batch.x.flip(-1), (5 * b).expand_as(batch.x), batch.x + b]
        for name, *operands in steps:
            whole = (pool[i] if d.is_floating_point else pool[i].long() for i, d in operands)
            cast = (each.to(d) for each, (_, d) in zip(whole, operands, strict=True))
            pool.append(MIXING[name](*cast).clone())
        terms = (each.float().div(5).asinh() for each in pool)
        return 0 * a.sum(), (sum(terms) * torch.arange(1, 5) * b).sum(-1) * batch.y

    while len(steps) < len(names):
        sources = rng.choice(4 + len(steps), 2, replace=False).tolist()
        steps.append((names[len(steps)], *((i, DTYPES[rng.integers(7)]) for i in sources)))
        try:
            densities(at := position.clone().requires_grad_(), batch)[1].sum().backward(inputs=at)
        except RuntimeError:  # Torch itself refuses these dtypes.
            steps.pop()
    assert_same(*both_ways(densities, position, batch), 1e-5)


@pytest.mark.parametrize("name", MIXING)
def test_every_operation_on_mixed_dtypes(name):
    assert_mixes_as_torch(list(MIXING).index(name), [name] * 3)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_of_mixed_dtypes(seed):
    assert_mixes_as_torch(seed, np.random.default_rng(seed).choice(list(MIXING), 6))


def assert_compiles(model, X, y):
    target = target_of(model, X, y, standardize=False)
    fast = select_backend(target, required=False, progress=SILENT)
    assert fast.path == "compiled", fast.notes
    position = target.initial(3, seeded(5))
    for options in ({}, {"rows": torch.arange(7, 12), "weight": 0.3, "prior_weight": 0.6}):
        expected, found = (each.value_and_grad(position, **options) for each in (target, fast))
        torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-3)
        torch.testing.assert_close(
            found[1], expected[1], rtol=0, atol=1e-4 * expected[1].abs().max()
        )


ONES = torch.ones(3)
PRIORS = [
    dist.Beta(2 * ONES, 3.0),
    dist.Cauchy(ONES, 1.0),
    dist.Chi2(ONES),
    dist.Dirichlet(2 * ONES),
    dist.Exponential(ONES),
    dist.Gamma(2 * ONES, 1.0),
    dist.Gumbel(ONES, 1.0),
    dist.HalfCauchy(ONES),
    dist.HalfNormal(ONES),
    dist.InverseGamma(3 * ONES, 1.0),
    dist.Laplace(ONES, 1.0),
    dist.Logistic(ONES, 1.0),
    dist.LogNormal(0.0, ONES),
    dist.MultivariateNormal(ONES, 0.5 + torch.eye(3)),
    dist.Pareto(ONES, 3.0),
    dist.StudentT(4.0, ONES),
    dist.Uniform(-ONES, 2.0),
    dist.Weibull(ONES, 2.0),
    dist.LKJCholesky(3, 2.0),
]


@pytest.mark.parametrize("prior", PRIORS, ids=lambda prior: type(prior).__name__)
def test_priors_and_their_constraints(prior):
    def model(x, y=None):
        w = pyro.sample("w", prior.to_event()).reshape(-1, 3).sum(0)
        pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)

    assert_compiles(model, *linear())


LIKELIHOODS = {
    "bernoulli": (lambda f, s: dist.Bernoulli(logits=f), "binary"),
    "bernoulli-probs": (lambda f, s: dist.Bernoulli(f.sigmoid()), "binary"),
    "categorical": (
        lambda f, s: dist.Categorical(logits=torch.stack([f, s * f, 0 * f], -1)),
        "classes",
    ),
    "categorical-probs": (
        lambda f, s: dist.Categorical(torch.stack([f, s * f, 0 * f], -1).softmax(-1)),
        "classes",
    ),
    "binomial": (lambda f, s: dist.Binomial(5, logits=f), "classes"),
    "poisson": (lambda f, s: dist.Poisson(f.exp()), "classes"),
    "negative-binomial": (lambda f, s: dist.NegativeBinomial(s, logits=f), "classes"),
    "gamma-poisson": (lambda f, s: dist.GammaPoisson(s, f.exp()), "classes"),
    "gamma": (lambda f, s: dist.Gamma(s, f.exp()), "positive"),
    "beta": (lambda f, s: dist.Beta(s * f.sigmoid(), s), "positive"),
    "log-normal": (dist.LogNormal, "positive"),
    "weibull": (lambda f, s: dist.Weibull(f.exp(), s), "positive"),
    "student-t": (lambda f, s: dist.StudentT(2 + s, f, s), "positive"),
    "laplace": (dist.Laplace, "positive"),
    "multivariate": (
        lambda f, s: dist.MultivariateNormal(
            torch.stack([f, -f], -1), scale_tril=s * torch.ones(2, 2).tril()
        ),
        "pairs",
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihoods(name):
    (likelihood, kind), (X, y) = LIKELIHOODS[name], linear()

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 0.3 * ONES).to_event(1))
        spread = pyro.sample("spread", dist.LogNormal(0.0, 0.5))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood(x @ w, spread), obs=y)

    targets = {
        "binary": y > 0,
        "classes": np.digitize(y, [0, 2]),
        "positive": 1 / (1 + np.exp(-y / 3)),
    }
    assert_compiles(model, X, (targets | {"pairs": X[:, :2]})[kind])


def test_crossed_groups_with_their_own_slopes():
    def model(x, y=None):
        first, second = x[:, 0].long(), x[:, 1].long()
        with pyro.plate("groups", 40):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
            slopes = pyro.sample("slopes", dist.Normal(0.0, ONES).to_event(1))
        mean = level[first] + slopes[first, second] + (slopes[first - 40] * x).sum(-1) / 40
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(40, size=300), rng.integers(3, size=300), rng.random(300)])
    assert_compiles(model, X, rng.normal(size=300))


def test_data_are_rounded_as_torch_rounds_them():
    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(torch.arange(10.0), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(level[(10 * x[:, 0]).long()] + (x[:, 0] > 0.3), 1.0), obs=y)

    assert_compiles(model, np.arange(40)[:, None] % 10 / 10, np.linspace(0, 9, 40))
