"""Races between steps. Each part yields a table's header and then its rows."""

import itertools
import tempfile
from pathlib import Path

from benchmarks.contenders import load, netapix_eager, peak_memory
from benchmarks.race import ROOT, race
from netapix.plotting.canvas import COLOURS, saved_figure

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
    "dense-adam",
]


def path_of(name):
    return Path(name).resolve() if name.endswith(".npx") else ROOT / f"benchmarks/networks/{name}.npx"


def milliseconds(result):
    return f"{1000 * result.seconds:.3g}" if result.seconds < 0.9995 else f"{1000 * result.seconds:,.0f}"


def speedup(results):
    """The fastest peer's time over netapix's, whose result is the first."""
    netapix, *peers = results.values()
    return min(peer.seconds for peer in peers) / netapix.seconds


def without(contenders, titles):
    return {title: contender for title, contender in contenders.items() if title not in titles}


def in_both_layouts(name, options):
    return {"PyTorch NHWC": (name, options), "PyTorch NCHW": (name, options | {"channels_last": False})}


def training(options):
    common = {"threads": options.threads}
    ratios = {}
    contenders = {
        "netapix": ("netapix_train", common),
        **in_both_layouts("torch_train", common),
        "torch.compile": ("torch_train", common | {"compiled": True}),
        "JAX": ("jax_train", common),
    }
    contenders = without(contenders, options.without)
    yield "Network", *(f"{title}, ms" for title in contenders), "Ratio", "GFLOP/s", "Of peak"
    for name in options.networks or MAIN + OTHERS + NEWER:
        entrants = without(contenders, [title for title, network in ABSENT if network == name])
        results = race(path_of(name), entrants | {"peak": ("arithmetic_peak", common)}, options.rounds)
        peak = 2**30 / results.pop("peak").fastest
        model, settings = load(path_of(name))
        rate = settings.batch * sum(model.network.graph.training_flops().values()) / results["netapix"].seconds
        ratios[name] = speedup(results)
        yield (
            name,
            *(milliseconds(results[title]) if title in results else "" for title in contenders),
            f"{ratios[name]:.2f}",
            f"{rate / 1e9:.0f}",
            f"{rate / peak:.0%}",
        )
    if options.chart:
        plot_ratios(ratios, options.threads, options.chart)


def plot_ratios(ratios, thread_count, path):
    with saved_figure(path, 7.5, 1.1 + 0.27 * len(ratios)) as figure:
        axes = figure.subplots()
        bars = axes.barh(list(ratios), list(ratios.values()), color=COLOURS[0])
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.axvline(1, color=COLOURS[1])
        axes.invert_yaxis()
        axes.margins(x=0.08, y=0.02)
        axes.set_xlabel(f"training speed, where 1 is the fastest peer ({thread_count} threads)")


def recipe_steps(options):
    """A step of the config that `init` writes for each `--data`, a folder of masks or boxes."""
    from netapix.recipes import starter_config
    from netapix.recipes.recipe import InitOptions

    yield "Recipe for", "netapix, ms", "PyTorch NHWC, ms", "PyTorch NCHW, ms", "Ratio"
    for data in map(Path.resolve, map(Path, options.data)):
        text, _ = starter_config(data, InitOptions())
        common = {"threads": options.threads, "data": str(data)}
        contenders = {"netapix": ("netapix_train", common), **in_both_layouts("torch_train", common)}
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "net.npx")
            config.write_text(text.replace("threshold=f1", "threshold=0.5"))  # since nothing is held out
            results = race(config, contenders, options.rounds)
        yield data.parent.name, *map(milliseconds, results.values()), f"{speedup(results):.2f}"


def bf16(options):
    common = {"threads": options.threads}
    contenders = {
        "netapix `bf16`": ("netapix_train", common | {"precision": "bf16"}),
        "PyTorch autocast": ("torch_train", common | {"autocast": True}),
    }
    yield "Network", *(f"{title}, ms" for title in contenders), "Ratio"
    for name in options.networks or ["dinov2", "resnet18-shape"]:
        results = race(path_of(name), contenders, options.rounds)
        yield name, *map(milliseconds, results.values()), f"{speedup(results):.2f}"


def threads(options):
    common = {"threads": options.threads}
    contenders = {
        "1 thread": ("netapix_train", {"threads": 1}),
        f"{options.threads} threads": ("netapix_train", common),
    }
    # Cores that share a machine do not double its arithmetic either, so that is measured in the common race.
    peaks = {"one core": ("arithmetic_peak", {"threads": 1}), "all cores": ("arithmetic_peak", common)}
    yield "Network", *(f"{title}, ms" for title in contenders), "Gain", "Gain of the peak"
    cases = [(name, name, {}) for name in options.networks or MAIN]
    cases.append(("denoise, batch 1", "denoise", {"batch": 1}))
    for label, name, overrides in cases:
        runs = {title: (function, settings | overrides) for title, (function, settings) in contenders.items()}
        one_thread, all_threads, one_core, all_cores = race(path_of(name), runs | peaks, options.rounds).values()
        gain = one_thread.seconds / all_threads.seconds
        peak_gain = one_core.seconds / all_cores.seconds
        yield label, milliseconds(one_thread), milliseconds(all_threads), f"{gain:.2f}", f"{peak_gain:.2f}"


def inference(options):
    functions = {"netapix": "netapix_predict", "PyTorch": "torch_predict", "ONNX Runtime": "onnx_predict"}
    yield "Network", "Samples", *(f"{title}, ms" for title in functions), "Ratio"
    for name, batch in itertools.product(options.networks or ["mlp", "convnet", "resnet18-shape", "dinov2"], (1, 32)):
        common = {"threads": options.threads, "batch": batch}
        contenders = {title: (function, common) for title, function in functions.items()}
        results = race(path_of(name), without(contenders, options.without), options.rounds)
        yield (
            name,
            batch,
            *(milliseconds(results[title]) if title in results else "" for title in functions),
            f"{speedup(results):.2f}",
        )


def eager(options):
    common = {"threads": options.threads}
    contenders = {"netapix": ("netapix_eager", common), **in_both_layouts("torch_train", common)}
    yield "Eager loop", *(f"{title}, ms" for title in contenders), "Ratio"
    for name in options.networks or ["lenet", "convnet"]:
        results = race(path_of(name), contenders, options.rounds)
        yield name, *map(milliseconds, results.values()), f"{speedup(results):.2f}"


def memory(options):
    """Peak memory on four batches of data. PyTorch's allocator is left as it is, which is its thriftier setting."""
    common = {"threads": options.threads, "environment": {"SMALL_DATA": "1"}}
    contenders = {"netapix": ("netapix_train", common), **in_both_layouts("torch_train", common)}
    yield "Peak memory", "netapix, MiB", "PyTorch, MiB", "Share"
    for name in options.networks or MAIN:
        race(path_of(name), {"compiling": contenders["netapix"]}, 1)
        netapix, *peers = (result.memory for result in race(path_of(name), contenders, 2, tuned=False).values())
        yield name, f"{netapix:.0f}", f"{min(peers):.0f}", f"{netapix / min(peers):.0%}"


def steadiness(options):
    """Whether an eager loop's memory grows."""
    work = netapix_eager(path_of("lenet"), options.threads)
    marks = (100, 1000, 10_000)
    yield "Eager loop on lenet", *(f"After {steps:,} steps" for steps in marks)
    peaks = []
    for step in range(1, marks[-1] + 1):
        work()
        if step in marks:
            peaks.append(peak_memory())
    yield "Growth of the peak, MiB", *(f"{peak - peaks[0]:.1f}" for peak in peaks)


def gpu(options):
    common = {"threads": options.threads}
    contenders = {
        "netapix": ("netapix_train", common | {"device": "gpu"}),
        **in_both_layouts("torch_train", common | {"device": "cuda"}),
    }
    yield "On the GPU", *(f"{title}, ms" for title in contenders), "Ratio"
    for name in options.networks or MAIN:
        results = race(path_of(name), contenders, min(options.rounds, 3))
        yield name, *map(milliseconds, results.values()), f"{speedup(results):.2f}"
