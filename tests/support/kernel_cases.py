"""Random calls of every kernel, and a check of any backend against the float64 reference.

A case is a function of a random generator that returns a kernel's name and its arguments.
"""

import numpy as np

from netapix.backends.reference import Backend
from netapix.backends.types import FUSABLE, LOSSES, POINTWISE, RULES, Loss, Update, Window

GUARD = 96
EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 47, 48, 63, 64, 65, 100]


def size(rng, most=100):
    """Mostly near a multiple of a vector or a tile."""
    return int(
        rng.choice([edge for edge in EDGES if edge <= most]) if rng.random() < 0.7 else rng.integers(1, most + 1)
    )


def pick(rng, options):
    return options[rng.integers(len(options))]


def values(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def output(*shape):
    return np.full(shape, np.nan, np.float32)


def maybe(rng, buffer):
    return buffer if rng.random() < 0.8 else None


def activated(rng, kind, *shape):
    y = np.empty(shape, np.float32)
    Backend().activate(values(rng, *shape), kind if kind != "gelu" else "linear", y)
    return y


def distinct(rng, *shape):
    """Values far enough apart that rounding never changes which is the largest."""
    return (rng.permutation(int(np.prod(shape))).reshape(shape) / np.prod(shape) - 0.5).astype(np.float32)


def dense_shapes(rng):
    large = rng.random() < 0.25
    return [pick(rng, [256, 300, 512, 777, 1024]) if large and rng.random() < 0.6 else size(rng) for _ in range(3)]


def dense(rng):
    batch, inputs, outputs = dense_shapes(rng)
    w = values(rng, inputs, outputs) / np.float32(inputs**0.5)
    return (
        "dense",
        values(rng, batch, inputs),
        w,
        maybe(rng, values(rng, outputs)),
        pick(rng, FUSABLE),
        output(batch, outputs),
    )


def dense_backward(rng):
    (batch, inputs, outputs), kind = dense_shapes(rng), pick(rng, FUSABLE)
    x, w, y = values(rng, batch, inputs), values(rng, inputs, outputs), activated(rng, kind, batch, outputs)
    gradients = [maybe(rng, output(*shape)) for shape in (x.shape, w.shape, (outputs,))]
    return "dense_backward", x, w, y, values(rng, batch, outputs), kind, *gradients


def convolution_shapes(rng):
    while True:
        tall, wide, stride = int(rng.integers(1, 8)), int(rng.integers(1, 8)), pick(rng, [1, 1, 2, 3, 5])
        batch, channels, filters = pick(rng, [1, 1, 2, 3, 5, 8]), size(rng, 33), size(rng, 70)
        if rng.random() < 0.5:  # where Winograd applies
            tall, stride, channels = pick(rng, [3, 3, 4, 5]), 1, size(rng, 65)
            wide = tall
        top, left, pool = int(rng.integers(4)), int(rng.integers(4)), pick(rng, [1, 1, 2, 3])
        height, width, extra = size(rng, 40), size(rng, 40), int(rng.integers(2))
        rows = ((height + 2 * top + extra - tall) // stride + 1) // pool
        columns = ((width + 2 * left + extra - wide) // stride + 1) // pool
        if rows > 0 and columns > 0:
            x, w = values(rng, batch, height, width, channels), values(rng, filters, tall, wide, channels)
            return (
                x,
                w / np.float32(w[0].size ** 0.5),
                Window(tall, wide, stride, top, left),
                pool,
                (batch, rows, columns, filters),
            )


def convolve(rng):
    x, w, window, pool, shape = convolution_shapes(rng)
    return "convolve", x, w, maybe(rng, values(rng, len(w))), window, pick(rng, FUSABLE), pool, output(*shape), None


def convolve_with_winners(rng):
    """A 1x1 identity filter leaves distinct values distinct."""
    channels, pool, batch = size(rng, 40), pick(rng, [2, 3]), size(rng, 5)
    x = distinct(rng, batch, pool + size(rng, 20), pool + size(rng, 20), channels)
    w = np.eye(channels, dtype=np.float32).reshape(channels, 1, 1, channels)
    shape = batch, x.shape[1] // pool, x.shape[2] // pool, channels
    return "convolve", x, w, values(rng, channels), Window(1, 1, 1), "relu", pool, output(*shape), output(*shape)


def convolve_backward(rng):
    (x, w, window, pool, shape), kind = convolution_shapes(rng), pick(rng, FUSABLE)
    winners = rng.integers(pool * pool, size=shape).astype(np.float32) if pool > 1 else None
    gradients = [maybe(rng, output(*wanted)) for wanted in (x.shape, w.shape, (len(w),))]
    y, dy = activated(rng, kind, *shape), values(rng, *shape)
    return "convolve_backward", x, w, y, winners, dy, window, kind, pool, *gradients


def pool_shapes(rng):
    window = Window(int(rng.integers(1, 5)), int(rng.integers(1, 5)), int(rng.integers(1, 5)))
    batch, down, across, channels = size(rng, 9), size(rng, 20) - 1, size(rng, 20) - 1, size(rng, 40)
    small = batch, down // window.stride + 1, across // window.stride + 1, channels
    return (batch, down + window.height, across + window.width, channels), small, window


def max_pool(rng):
    large, small, window = pool_shapes(rng)
    return "max_pool", values(rng, *large).round(), window, output(*small), maybe(rng, output(*small))


def max_pool_backward(rng):
    large, small, window = pool_shapes(rng)
    winners = rng.integers(window.height * window.width, size=small).astype(np.float32)
    return "max_pool_backward", winners, values(rng, *small), window, output(*large)


def sum_pool(rng):
    large, small, window = pool_shapes(rng)
    return "sum_pool", values(rng, *large), window, 0.3, output(*small)


def spread(rng):
    large, small, window = pool_shapes(rng)
    return "spread", values(rng, *small), window, 0.3, output(*large)


def table_shape(rng):
    return size(rng) * pick(rng, [1, 1, 30]), size(rng)


def moments(rng):
    rows, channels = table_shape(rng)
    x = values(rng, rows + 1, channels) + np.float32(pick(rng, [0, 300]))
    return "moments", x, output(channels), output(channels), values(rng, channels), abs(values(rng, channels))


def normalize(rng):
    shape = table_shape(rng)
    mean, variance, gain, bias = values(rng, 4, shape[1])
    return "normalize", values(rng, *shape), mean, abs(variance) + 1, gain, bias, pick(rng, FUSABLE), output(*shape)


def normalize_backward(rng):
    _, x, *figures, kind, dx = normalize(rng)
    if kind in ("relu", "leaky"):  # keep clear of the corner
        x, figures[0], figures[3] = x + np.sign(x), 0 * figures[0], 0 * figures[3]
    gradients = maybe(rng, dx), output(x.shape[1]), output(x.shape[1])
    return "normalize_backward", x, *figures, values(rng, *x.shape), kind, rng.random() < 0.7, *gradients


def add(rng):
    shape = table_shape(rng)
    return "add", values(rng, *shape), values(rng, *shape), pick(rng, FUSABLE), output(*shape)


def multiply(rng):
    shape = table_shape(rng)
    return "multiply", values(rng, *shape), values(rng, *shape), output(*shape)


def activate(rng):
    shape = table_shape(rng)
    return "activate", values(rng, *shape) * np.float32(pick(rng, [0.01, 1, 50])), pick(rng, POINTWISE), output(*shape)


def activate_backward(rng):
    shape, kind = table_shape(rng), pick(rng, POINTWISE)
    return "activate_backward", activated(rng, kind, *shape), values(rng, *shape), kind, output(*shape)


def dropout(rng):
    shape = table_shape(rng)
    key = np.array([rng.integers(-(2**31), 2**31), rng.integers(50)], np.int32)
    return "dropout", values(rng, *shape), key, int(rng.integers(2**32)), pick(rng, [0.1, 0.5]), output(*shape)


def softmax(rng):
    shape = table_shape(rng)
    return "softmax", values(rng, *shape) * np.float32(pick(rng, [1, 100])) - 200, output(*shape)


def softmax_backward(rng):
    shape = table_shape(rng)
    return "softmax_backward", abs(values(rng, *shape)), values(rng, *shape), output(*shape)


def loss(rng):
    shape = table_shape(rng)
    kind = Loss(pick(rng, LOSSES), pick(rng, [0, 0.1]), pick(rng, [np.inf, 3.0]))
    target, weights = rng.random(shape, np.float32), maybe(rng, rng.random(shape[0], np.float32))
    return "loss", kind, 3 * values(rng, *shape), target, weights, 0.25, output()


def loss_backward(rng):
    _, kind, y, *rest, _ = loss(rng)
    return "loss_backward", kind, y, *rest, np.array(1.5, np.float32), output(*y.shape)


def top_mask(rng):
    shape = size(rng), size(rng)
    return "top_mask", values(rng, *shape).round(), size(rng, shape[1]), output(*shape)


def outer(rng):
    rows, left, right = size(rng, 20), size(rng, 40), size(rng, 40)
    return "outer", values(rng, rows, left), values(rng, rows, right), output(rows, left * right)


def outer_backward(rng):
    _, a, b, y = outer(rng)
    return "outer_backward", a, b, values(rng, *y.shape), output(*a.shape), output(*b.shape)


def sparsity(rng):
    return "sparsity", rng.random((size(rng), size(rng)), np.float32), 0.05, 3.0, output()


def sparsity_backward(rng):
    _, x, rho, weight, _ = sparsity(rng)
    return "sparsity_backward", x * 0.9, rho, weight, np.array(1.5, np.float32), output(*x.shape)


def fill(rng):
    return "fill", 2.5, output(*table_shape(rng))


def copy_columns(rng):
    (rows, count), (before, after, out_before, out_after) = table_shape(rng), rng.integers(20, size=4).tolist()
    x, out = values(rng, rows, before + count + after), values(rng, rows, out_before + count + out_after)
    return "copy_columns", x, before, count, out_before, out


def transpose(rng):
    shape = table_shape(rng)
    return "transpose", values(rng, *shape), output(*shape[::-1])


def take_row(rng):
    table = rng.integers(-(2**31), 2**31, (size(rng), size(rng)), np.int32)
    return "take_row", table, rng.integers(len(table), size=1, dtype=np.int32), np.zeros_like(table[0])


def append(rng):
    return "append", np.array(0.5, np.float32), rng.integers(5, size=1, dtype=np.int32), values(rng, 5)


def gather(rng):
    shape = pick(rng, [(size(rng),), (size(rng, 20), size(rng, 20), size(rng, 4))])
    samples, batch = values(rng, size(rng), int(np.prod(shape))), size(rng)
    picks = np.stack([rng.integers(*bounds, batch) for bounds in ((0, len(samples)), (0, 2), (-3, 4), (-3, 4))], axis=1)
    return "gather", samples, picks.astype(np.int32), output(batch, *shape)


def add_squares(rng):
    return "add_squares", values(rng, *table_shape(rng)), np.array(2, np.float32)


def clip_factor(rng):
    return "clip_factor", np.array(4 * rng.random(), np.float32), 1.0, output()


def update(rng):
    penalties = [pick(rng, [0, 0, 0.1]) for _ in range(3)]
    how, shape = Update(pick(rng, RULES), 0.9, 0.99, 1e-8, *penalties), table_shape(rng)
    dw, w, mean, square = values(rng, 4, *shape)
    return "update", how, np.array([0.1, 2, 3], np.float32), np.array(0.5, np.float32), dw, w, mean, abs(square)


CASES = [
    dense, dense_backward, convolve, convolve_with_winners, convolve_backward, max_pool, max_pool_backward, sum_pool,
    spread, moments, normalize, normalize_backward, add, multiply, activate, activate_backward, dropout, softmax,
    softmax_backward, loss, loss_backward, top_mask, outer, outer_backward, sparsity, sparsity_backward, fill,
    copy_columns, transpose, take_row, append, gather, add_squares, clip_factor, update,
]  # fmt: skip


def guarded(backend, array):
    """A copy of `array` between two zones of NaN, which a stray read drags in and a stray write changes."""
    zone = np.full(GUARD, np.nan, np.float32).view(array.dtype)
    whole = backend.from_numpy(np.concatenate([zone, array.ravel(), zone]))
    return whole[GUARD:-GUARD].reshape(array.shape), whole


def check(backend, name, *arguments, tolerance=2e-5):
    """Run a kernel, and compare every buffer with the reference's, relative to that buffer's largest value."""
    is_buffer = [isinstance(argument, np.ndarray) for argument in arguments]
    truth = [
        argument.astype(np.float64 if argument.dtype == np.float32 else argument.dtype) if buffer else argument
        for argument, buffer in zip(arguments, is_buffer, strict=True)
    ]
    pairs = [guarded(backend, a) if buffer else (a, None) for a, buffer in zip(arguments, is_buffer, strict=True)]
    getattr(Backend(), name)(*truth)
    getattr(backend, name)(*(inside for inside, _ in pairs))

    call = f"{name}{tuple(getattr(argument, 'shape', argument) for argument in arguments)} on {backend.threads} threads"
    for index, ((_, whole), expected) in enumerate(zip(pairs, truth, strict=True)):
        if whole is not None:
            found = backend.to_numpy(whole)
            zones = np.concatenate([found[:GUARD], found[-GUARD:]]).view(np.float32)
            assert np.isnan(zones).all(), f"{call} wrote outside argument {index}"
            error = np.abs(found[GUARD:-GUARD] - expected.ravel()).max()
            allowed = tolerance * max(np.abs(expected).max(), 0.5) if expected.dtype == np.float64 else 0
            assert error <= allowed, f"{call}: argument {index} is off by {error:.3g}, more than {allowed:.3g}"
