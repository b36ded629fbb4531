"""Each part prints a table in Markdown. docs/performance.md explains the method."""

import argparse
import os
from pathlib import Path

from benchmarks import commands, evenness, precision, quality, server, steps
from netapix.machine import usable_cores

PARTS = {
    "steps": steps.training, "threads": steps.threads, "inference": steps.inference, "eager": steps.eager,
    "memory": steps.memory, "steadiness": steps.steadiness, "gpu": steps.gpu, "bf16": steps.bf16,
    "evenness": evenness.evenness, "server": server.server, "recipe-steps": steps.recipe_steps,
    "integers": precision.integers, "validation": precision.validation,
    "start": commands.start, "data": commands.data, "init": commands.init, "ranks": commands.ranks,
    "photos": quality.photos, "tables": quality.tables, "recipes": quality.recipes, "tuning": quality.tuning,
    "forecasts": quality.forecasts, "thresholds": quality.thresholds,
}  # fmt: skip

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="+", choices=PARTS)
parser.add_argument(
    "--network", dest="networks", action="append", help="a name in benchmarks/networks, or any config's path"
)
parser.add_argument("--threads", type=int, default=usable_cores())
parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
parser.add_argument(
    "--data", action="append", default=[], help="for the parts in quality.py and precision.py, and recipe-steps"
)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--chart", type=Path, help="draw the ratios of `steps` here")
parser.add_argument("--without", action="append", default=[], help="a peer to leave out, by its title")
parser.add_argument("--avx2", action="store_true", help="hold netapix and the peers to AVX2")
options = parser.parse_args()
if options.avx2:  # the contenders' processes inherit these. ONNX Runtime has no such switch
    os.environ.update(
        NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma", ATEN_CPU_CAPABILITY="avx2",
        ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2", XLA_FLAGS="--xla_cpu_max_isa=AVX2",
    )  # fmt: skip
for part in options.parts:
    print(f"\n## {part}\n")
    for index, row in enumerate(PARTS[part](options)):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if index == 0:
            print("|---" + "|--:" * (len(row) - 1) + "|", flush=True)
