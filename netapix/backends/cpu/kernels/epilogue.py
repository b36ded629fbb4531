"""The epilogue: what happens to a product on its way out of cache, and to a gradient on its way in.

A product lands in a thread's scratch, with pixels `pitch` floats apart. One pass then pools it, adds the bias,
activates it and writes the layer's output, so the full-size result never travels to memory.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, equal, load, maximum, prefetch, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.functions import LINEAR, activate, activation_gradient, add_compensated


@Kernel
def epilogue(
    z: Floats, stride: int, pitch: int, bias: Floats, rows: int, columns: int, channels: int,
    out: Floats, winners: Floats, out_pitch: int, kind: Constant, pool: Constant, biased: Constant, remember: Constant,
) -> None:  # fmt: skip
    """Write `rows` by `columns` output pixels and, if told to `remember` them, the pool's winners."""
    for row in range(rows):
        for column in range(columns):
            corner = z + pool * (row * stride + column * pitch)
            place = (row * columns + column) * out_pitch
            for channel in range(0, channels, LANES):
                lanes = channels - channel
                best = load(corner + channel)
                winner = splat(0)
                for tap in range(1, pool * pool):
                    value = load(corner + channel + tap // pool * stride + tap % pool * pitch)
                    winner = where(value > best, tap, winner)
                    best = maximum(best, value)
                if biased:
                    best += load(bias + channel, lanes)
                store(out + place + channel, activate(best, kind), lanes)
                if remember:
                    store(winners + place + channel, winner, lanes)


@Kernel
def epilogue_backward(
    y: Floats, dy: Floats, winners: Floats, rows: int, columns: int, channels: int,
    dz: Floats, stride: int, pitch: int, db: Floats, db_error: Floats, kind: Constant, pool: Constant,
) -> None:  # fmt: skip
    """The gradient of `epilogue`. Writes `dz` and adds to `db`, both in whole vectors."""
    for row in range(rows):
        # A few pixels at a time: sums stay in registers, while the next few are prefetched in order.
        for start in range(0, columns, 16):
            for channel in range(0, channels, LANES):
                lanes = channels - channel
                total = splat(0)
                for column in range(start, min(start + 16, columns)):
                    place = (row * columns + column) * channels + channel
                    later = (row * columns + start + 16) * channels + 16 * channel + (column - start) * LANES
                    prefetch(dy + later)
                    gradient = load(dy + place, lanes)
                    if kind != LINEAR:
                        prefetch(y + later)
                        gradient = activation_gradient(load(y + place, lanes), gradient, kind)
                    total += gradient
                    corner = dz + pool * (row * stride + column * pitch) + channel
                    if pool == 1:
                        store(corner, gradient)
                        continue
                    winner = load(winners + place, lanes)
                    for tap in range(pool * pool):
                        store(
                            corner + tap // pool * stride + tap % pool * pitch, where(equal(winner, tap), gradient, 0)
                        )
                add_compensated(db + channel, db_error + channel, total)
