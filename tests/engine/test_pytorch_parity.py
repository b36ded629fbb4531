import random
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix import functional as F
from netapix.config.settings import Settings
from netapix.training.schedule import Schedule
from tests.support.networks import ROOT, SMALL, classified, errors_in, write

torch = pytest.importorskip("torch")

from benchmarks.contenders import load, random_data  # noqa: E402
from benchmarks.torch_twin import Twin, from_torch, to_torch  # noqa: E402

NETWORKS = ["mlp", "wide-filters", "lenet", "convnet", "resnet", "denoise"]


def both_trained(config, x, y, dtype=torch.float64, before_step=None, **overrides):
    """Ten updates in each, from the same start: both lists of losses, then the start and both ends."""
    ours = nx.train(config, (x, y), iterations=10, shuffle=0, validation=0, out="run", **overrides)
    settings, start = load(Path("run/params/config.npx"))[1], nx.load("run/0.npw")
    twin, losses = Twin(start, dtype=dtype), []
    optimizer = twin.optimizer(settings, y[0].size, fused=False)
    for inputs, targets in zip(*(np.split(array, 10) for array in (x, y)), strict=True):
        optimizer.zero_grad()
        loss = twin.loss(to_torch(inputs).to(dtype), to_torch(targets).to(dtype))
        loss.backward()
        if before_step:
            before_step(twin)
        optimizer.step()
        losses.append(loss.item())
    theirs = np.concatenate([from_torch(weight).ravel() for weight in twin.weights.values()])
    return (
        errors_in("run/train.log"),
        losses,
        *(
            np.concatenate([array.ravel() for array in (slot.parameter.numpy() for slot in model.slots.values())])
            for model in (start, ours)
        ),
        theirs,
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_ten_steps_of_each_benchmark_network(name):
    config = ROOT / f"benchmarks/networks/{name}.npx"
    model, settings = load(config)
    our_losses, their_losses, start, ours, theirs = both_trained(
        config, *random_data(model, 10 * settings.batch), dtype=torch.float32
    )
    np.testing.assert_allclose(our_losses, their_losses, rtol=2e-3)
    # A ReLU within rounding of zero can go either way, and Adam then moves its weights by a whole step.
    assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs - start)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_are_within_1e_4_of_float64(name):
    """With smooth activations and pools, so that no rounding can pick another branch."""
    text = (ROOT / f"benchmarks/networks/{name}.npx").read_text().replace("relu", "th").replace("maxpool", "avgpool")
    model, settings = load(write("net.npx", text.replace("=softmax", "=linear")), "cpu")
    x, y = random_data(model, settings.batch)
    twin = Twin(model, dtype=torch.float64)
    twin.loss(to_torch(x).double(), to_torch(y.reshape(-1, *model.network.graph.output.shape)).double()).backward()
    F.mse(model.network(x), y).backward()
    for ours, theirs in zip(model.network.parameters(), twin.parameters(), strict=True):
        assert abs(ours.grad.numpy() - from_torch(theirs.grad)).max() < 1e-4 * theirs.grad.abs().max()


@pytest.mark.parametrize(
    "settings",
    [
        {"learning": "gradient", "momentum": 0.9, "l2": 0.1},
        {"learning": "sgd", "eta": 0.1},
        {"learning": "sgd", "momentum": 0.9, "l2": 0.01},
        {"learning": "adam", "l2": 0.01},
        {"learning": "adamw"},
        {"learning": "adamw", "decay": 0.3},
        {"learning": "rmsprop", "eta": None},
        {"learning": "rmsprop", "momentum": 0.5, "l2": 0.01},
        {"learning": "sgd", "eta": 0.5, "clip": 0.1},
    ],
    ids=str,
)
def test_ten_steps_of_each_optimizer(settings):
    clip = (
        (lambda twin: torch.nn.utils.clip_grad_norm_(twin.parameters(), settings["clip"]))
        if "clip" in settings
        else None
    )
    our_losses, their_losses, _, ours, theirs = both_trained(
        write("net.npx", SMALL), *classified(80, (6,), 3), before_step=clip, **settings
    )
    np.testing.assert_allclose(our_losses, their_losses, atol=1e-5)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(
    ("activation", "loss"),
    [
        ("gelu", "mae"),
        ("softmax", "msqe"),
        ("logistic", "binary"),
        ("softmax", "entropy\nsmoothing=0.2"),
        ("softplus", "mse"),
    ],
)
def test_ten_steps_with_each_loss(activation, loss):
    config = write(
        "net.npx", SMALL.replace("softmax", activation).replace("relu", "leaky") + f"[loss]\nactivation={loss}"
    )
    our_losses, their_losses, _, ours, theirs = both_trained(config, *classified(80, (6,), 3))
    np.testing.assert_allclose(our_losses, their_losses, atol=1e-5)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_lbfgs_follows_scipy_on_pytorchs_gradients():
    minimize, (x, y) = pytest.importorskip("scipy.optimize").minimize, classified(60, (6,), 3)
    nx.train(
        write("net.npx", SMALL.replace("relu", "th")), (x, y), learning="lbfgs", iterations=10, validation=0, out="run"
    )
    twin, losses = Twin(nx.load("run/0.npw"), dtype=torch.float64), []

    def objective(vector):
        torch.nn.utils.vector_to_parameters(torch.tensor(vector), twin.parameters())
        loss = twin.loss(torch.tensor(x).double(), torch.tensor(y).double())
        return loss.item(), torch.cat([part.ravel() for part in torch.autograd.grad(loss, twin.parameters())]).numpy()

    start = nx.load("run/0.npw").network.flat_weights().astype(float)
    minimize(
        objective,
        start,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 10},
        callback=lambda vector: losses.append(objective(vector)[0]),
    )
    np.testing.assert_allclose(errors_in("run/train.log"), losses, atol=2e-4)


@pytest.mark.parametrize("kind", ["cosine", "onecycle"])
def test_schedules(kind):
    optimizer, schedulers, rates = torch.optim.SGD([torch.zeros(1)], 0.1), torch.optim.lr_scheduler, []
    theirs = (
        schedulers.CosineAnnealingLR(optimizer, 47) if kind == "cosine" else schedulers.OneCycleLR(optimizer, 0.1, 47)
    )
    for _ in range(46):
        rates.append(theirs.get_last_lr()[0])
        optimizer.step(), theirs.step()
    np.testing.assert_allclose(Schedule(Settings(iterations=47, schedule=kind), 10).rates(0.1, 0, 46), rates)


# Each takes the library's way to concatenate, a chooser, and two matrices of the shape (3, 4).
EXPRESSIONS = [
    lambda cat, pick, a, b: a + b[pick(3)],
    lambda cat, pick, a, b: a - 2 * b[:, pick(4)].reshape(3, 1),
    lambda cat, pick, a, b: (a * b).tanh(),
    lambda cat, pick, a, b: a / (b**2 + 1),
    lambda cat, pick, a, b: (a.abs() + 0.5) ** b.sin(),
    lambda cat, pick, a, b: (a @ b.T @ a).cos(),
    lambda cat, pick, a, b: (-(a**2)).exp() + (b * b + 1).log(),
    lambda cat, pick, a, b: a - b.mean(pick(2), keepdims=True),
    lambda cat, pick, a, b: a * b.sum(0).sin(),
    lambda cat, pick, a, b: a + (b.amax(0) if isinstance(b, torch.Tensor) else b.max(0)),
    lambda cat, pick, a, b: a.T.reshape(3, 4) - b[[pick(3), pick(3), pick(3)]],
    lambda cat, pick, a, b: cat([a[:, :3], b], 1)[:, 1:5],
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(40))
def test_random_expression_graphs(seed, dtype):
    arrays, results = np.random.default_rng(seed).standard_normal((3, 3, 4)).astype(dtype), []
    for make, cat in ((nx.Tensor, nx.concatenate), (torch.tensor, torch.cat)):
        chance, leaves = random.Random(seed), [make(array, requires_grad=True) for array in arrays]
        values = list(leaves)
        for _ in range(12):
            values.append(chance.choice(EXPRESSIONS)(cat, chance.randrange, *chance.choices(values, k=2)))
        total = sum(value.mean() for value in values)
        total.backward()
        results.append(np.concatenate([[total.item()], *(leaf.grad.numpy().ravel() for leaf in leaves)]))
    np.testing.assert_allclose(*results, atol=(1e-4 if dtype == np.float32 else 1e-11) * abs(results[1]).max())
