"""Races between steps. Each part yields a table's header and then its rows."""

import itertools
from pathlib import Path

from benchmarks.contenders import load, netapix_eager, peak_memory
from benchmarks.race import ROOT, race
from netapix.plotting.canvas import COLOURS, drawing

MAIN = ["mlp", "wide-filters", "lenet", "convnet", "resnet", "denoise"]
NEWER = ["mobilenet", "lstm", "table", "dinov2"]
# JAX has no twin of these, and torch.compile fails on oneDNN's LSTM.
ABSENT = {*(("JAX", name) for name in NEWER), ("torch.compile", "lstm")}
OTHERS = [
    "resnet18-shape",
    "odd-channels",
    "pointwise",
    "five-by-five",
    "strided",
    "large-images",
    "deep-channels",
    "wide-dense",
]


def path_of(name):
    return Path(name).resolve() if name.endswith(".npx") else ROOT / f"benchmarks/networks/{name}.npx"


def milliseconds(result):
    return f"{1000 * result.seconds:.3g}" if result.seconds < 0.9995 else f"{1000 * result.seconds:,.0f}"


def against_peers(results):
    """Our result is the first."""
    ours, *peers = results.values()
    return min(peer.seconds for peer in peers) / ours.seconds


def in_both_layouts(name, options):
    return {"PyTorch NHWC": (name, options), "PyTorch NCHW": (name, options | {"channels_last": False})}


def training(options):
    same = {"threads": options.threads}
    ratios = {}
    contenders = {
        "netapix": ("netapix_train", same),
        **in_both_layouts("torch_train", same),
        "torch.compile": ("torch_train", same | {"compiled": True}),
        "JAX": ("jax_train", same),
    }
    contenders = {title: own for title, own in contenders.items() if title not in options.without}
    yield "Network", *(f"{title}, ms" for title in contenders), "Ratio", "GFLOP/s", "Of peak"
    for name in options.networks or MAIN + OTHERS + NEWER:
        taking_part = {title: own for title, own in contenders.items() if (title, name) not in ABSENT}
        results = race(path_of(name), taking_part | {"peak": ("arithmetic_peak", same)}, options.rounds)
        peak = 2**30 / results.pop("peak").fastest
        model, settings = load(path_of(name))
        rate = settings.batch * sum(model.network.graph.training_operations().values()) / results["netapix"].seconds
        ratios[name] = against_peers(results)
        yield (
            name,
            *(milliseconds(results[title]) if title in results else "" for title in contenders),
            f"{ratios[name]:.2f}",
            f"{rate / 1e9:.0f}",
            f"{rate / peak:.0%}",
        )
    if options.chart:
        with drawing(options.chart, 7.5, 1.1 + 0.27 * len(ratios)) as figure:
            axes = figure.subplots()
            axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=COLOURS[0]), fmt="%.1f×", padding=3)
            axes.axvline(1, color=COLOURS[1])
            axes.invert_yaxis()
            axes.margins(x=0.08, y=0.02)
            axes.set_xlabel(f"training speed, where 1 is the fastest peer ({options.threads} threads)")


def bf16(options):
    same = {"threads": options.threads}
    contenders = {
        "netapix `bf16`": ("netapix_train", same | {"precision": "bf16"}),
        "PyTorch autocast": ("torch_train", same | {"autocast": True}),
    }
    yield "Network", *(f"{title}, ms" for title in contenders), "Ratio"
    for name in options.networks or ["dinov2", "resnet18-shape"]:
        results = race(path_of(name), contenders, options.rounds)
        yield name, *map(milliseconds, results.values()), f"{against_peers(results):.2f}"


def threads(options):
    same = {"threads": options.threads}
    contenders = {
        "1 thread": ("netapix_train", {"threads": 1}),
        f"{options.threads} threads": ("netapix_train", same),
    }
    # Cores that share a machine do not double its arithmetic either, so that is measured in the same race.
    peaks = {"one core": ("arithmetic_peak", {"threads": 1}), "all cores": ("arithmetic_peak", same)}
    yield "Network", *(f"{title}, ms" for title in contenders), "Gain", "Gain of the peak"
    for name, batch in [*((name, {}) for name in options.networks or MAIN), ("denoise", {"batch": 1})]:
        runs = {title: (kind, own | batch) for title, (kind, own) in contenders.items()}
        *results, one_core, all_cores = race(path_of(name), runs | peaks, options.rounds).values()
        gains = (f"{one.seconds / many.seconds:.2f}" for one, many in (results[:2], (one_core, all_cores)))
        yield name + ", batch 1" * len(batch), *map(milliseconds, results), *gains


def inference(options):
    titles = "netapix", "PyTorch", "ONNX Runtime"
    yield "Network", "Samples", *(f"{title}, ms" for title in titles), "Ratio"
    for name, batch in itertools.product(options.networks or ["mlp", "convnet", "resnet18-shape", "dinov2"], (1, 32)):
        same = {"threads": options.threads, "batch": batch}
        contenders = dict(
            zip(titles, (("netapix_predict", same), ("torch_predict", same), ("onnx_predict", same)), strict=True)
        )
        results = race(
            path_of(name),
            {title: own for title, own in contenders.items() if title not in options.without},
            options.rounds,
        )
        yield (
            name,
            batch,
            *(milliseconds(results[title]) if title in results else "" for title in titles),
            f"{against_peers(results):.2f}",
        )


def eager(options):
    same = {"threads": options.threads}
    contenders = {"netapix": ("netapix_eager", same), **in_both_layouts("torch_train", same)}
    yield "Eager loop", *(f"{title}, ms" for title in contenders), "Ratio"
    for name in options.networks or ["lenet", "convnet"]:
        results = race(path_of(name), contenders, options.rounds)
        yield name, *map(milliseconds, results.values()), f"{against_peers(results):.2f}"


def memory(options):
    """On four batches of data, and with PyTorch's allocator left as it is, which is its thriftier setting."""
    same = {"threads": options.threads, "environment": {"SMALL_DATA": "1"}}
    contenders = {"netapix": ("netapix_train", same), **in_both_layouts("torch_train", same)}
    yield "Peak memory", "netapix, MiB", "PyTorch, MiB", "Share"
    for name in options.networks or MAIN:
        race(path_of(name), {"compiling": contenders["netapix"]}, 1)
        ours, *peers = (result.memory for result in race(path_of(name), contenders, 2, tuned=False).values())
        yield name, f"{ours:.0f}", f"{min(peers):.0f}", f"{ours / min(peers):.0%}"


def steadiness(options):
    work = netapix_eager(path_of("lenet"), options.threads)
    marks = (100, 1000, 10_000)
    yield "Eager loop on lenet", *(f"After {steps:,} steps" for steps in marks)
    peaks = [peak_memory() for step in range(1, marks[-1] + 1) if work() and step in marks]
    yield "Growth of the peak, MiB", *(f"{peak - peaks[0]:.1f}" for peak in peaks)


def gpu(options):
    same = {"threads": options.threads}
    contenders = {
        "netapix": ("netapix_train", same | {"device": "gpu"}),
        **in_both_layouts("torch_train", same | {"device": "cuda"}),
    }
    yield "On the GPU", *(f"{title}, ms" for title in contenders), "Ratio"
    for name in options.networks or MAIN:
        results = race(path_of(name), contenders, min(options.rounds, 3))
        yield name, *map(milliseconds, results.values()), f"{against_peers(results):.2f}"
