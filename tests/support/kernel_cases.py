"""Random calls of every kernel, and a check of any backend against the float64 reference.

A case is a function of a random generator that returns a kernel's name and its arguments.
"""

import numpy as np

from netapix.backends.functions import ACTIVATIONS, BINARY, CELLS, FUSABLE, LOSSES, RULES, UNARY
from netapix.backends.reference import Backend
from netapix.backends.types import UNCHANGED, Loss, Update, View, Window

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
    """What a function saves for its backward pass."""
    x = arguments_of(rng, kind, shape)
    return x if UNARY[kind].saves == "input" else UNARY[kind].value(x)


def arguments_of(rng, kind, shape):
    x = 3 * values(rng, *shape)
    return abs(x) + np.float32(0.01) if kind in ("log", "sqrt") else x


def distinct(rng, *shape):
    """Values far enough apart that rounding never changes which is the largest."""
    return (rng.permutation(int(np.prod(shape))).reshape(shape) / np.prod(shape) - 0.5).astype(np.float32)


def dense_shapes(rng):
    large = rng.random() < 0.25
    return [pick(rng, [256, 300, 512, 777, 1024]) if large and rng.random() < 0.6 else size(rng) for _ in range(3)]


def dense(rng):
    batch, inputs, outputs = dense_shapes(rng)
    batch = pick(rng, [batch, batch, 1400])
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
    batch, inputs, outputs = dense_shapes(rng)
    kind = pick(rng, FUSABLE)
    batch = pick(rng, [batch, batch, 1400]) if inputs * outputs < 10**5 else batch
    x = values(rng, batch, inputs)
    w = values(rng, inputs, outputs)
    y = activated(rng, kind, batch, outputs)
    gradients = [maybe(rng, output(*shape)) for shape in (x.shape, w.shape, (outputs,))]
    return "dense_backward", x, w, y, values(rng, batch, outputs), kind, *gradients


def convolution_shapes(rng):
    while True:
        tall = int(rng.integers(1, 8))
        wide = int(rng.integers(1, 8))
        stride = pick(rng, [1, 1, 2, 3, 5])
        batch = pick(rng, [1, 1, 2, 3, 5, 8])
        channels = size(rng, 33)
        filters = size(rng, 70)
        groups = 1
        dilation = 1
        if (kind := rng.random()) < 0.35:  # where Winograd applies
            tall = pick(rng, [3, 3, 4, 5])
            stride = 1
            channels = size(rng, 65)
            wide = tall
        elif kind < 0.5:  # depthwise
            groups = size(rng)
            channels = 1
            filters = 1
            dilation = pick(rng, [1, 1, 2])
        elif kind < 0.7:
            groups = size(rng, 5)
            channels = size(rng, 17)
            filters = size(rng, 24)
            dilation = pick(rng, [1, 2, 3])
        elif kind < 0.88:  # where it goes in blocks
            stride = pick(rng, [1, 2, 3])
            channels = 31 + size(rng, 110)
            filters = size(rng, 140)
            tall, wide = rng.integers(3, 3 * stride + 1, 2).tolist()
        window = Window(tall, wide, stride, int(rng.integers(4)), int(rng.integers(4)), dilation)
        height = size(rng, 40)
        width = size(rng, 40)
        extra = int(rng.integers(2))
        pool = pick(rng, [1, 1, 2, 3])
        rows = ((height + 2 * window.top + extra - window.spanned().height) // stride + 1) // pool
        columns = ((width + 2 * window.left + extra - window.spanned().width) // stride + 1) // pool
        if rows > 0 and columns > 0:
            x = values(rng, batch, height, width, groups * channels)
            w = values(rng, groups * filters, tall, wide, channels)
            return x, w / np.float32(w[0].size ** 0.5), window, pool, (batch, rows, columns, len(w))


def convolve(rng):
    x, w, window, pool, shape = convolution_shapes(rng)
    return "convolve", x, w, maybe(rng, values(rng, len(w))), window, pick(rng, FUSABLE), pool, output(*shape), None


def convolve_with_winners(rng):
    """A 1x1 identity filter leaves distinct values distinct."""
    channels = size(rng, 40)
    pool = pick(rng, [2, 3])
    batch = size(rng, 5)
    x = distinct(rng, batch, pool + size(rng, 20), pool + size(rng, 20), channels)
    w = np.eye(channels, dtype=np.float32).reshape(channels, 1, 1, channels)
    shape = batch, x.shape[1] // pool, x.shape[2] // pool, channels
    return "convolve", x, w, values(rng, channels), Window(1, 1, 1), "relu", pool, output(*shape), output(*shape)


def convolve_backward(rng):
    x, w, window, pool, shape = convolution_shapes(rng)
    kind = pick(rng, FUSABLE)
    winners = rng.integers(pool * pool, size=shape).astype(np.float32) if pool > 1 else None
    gradients = [maybe(rng, output(*wanted)) for wanted in (x.shape, w.shape, (len(w),))]
    y = activated(rng, kind, *shape)
    dy = values(rng, *shape)
    return "convolve_backward", x, w, y, winners, dy, window, kind, pool, *gradients


def pool_shapes(rng):
    tall, wide, stride = rng.integers(1, 5, 3).tolist()
    (top, bottom), (left, right) = (rng.integers(pick(rng, [1, side]), size=2).tolist() for side in (tall, wide))
    batch = size(rng, 9)
    height = size(rng, 20) - 1 + tall
    width = size(rng, 20) - 1 + wide
    channels = size(rng, 40)
    small = batch, (height + top + bottom - tall) // stride + 1, (width + left + right - wide) // stride + 1, channels
    return (batch, height, width, channels), small, Window(tall, wide, stride, top, left)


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
    return (
        "normalize",
        values(rng, *shape),
        mean,
        abs(variance) + 1,
        gain,
        bias,
        0.01,
        pick(rng, list(ACTIVATIONS)),
        output(*shape),
    )


def normalize_backward(rng):
    _, x, *figures, kind, dx = normalize(rng)
    if kind in ("relu", "leaky", "relu6", "hardsigmoid", "hardswish"):  # keep clear of the corners
        x, figures[:4] = (
            x.round(1) + np.float32(0.05),
            np.outer([0, 0.99, 1, 0], np.ones(x.shape[1])).astype(np.float32),
        )
    gradients = maybe(rng, dx), output(x.shape[1]), output(x.shape[1])
    return "normalize_backward", x, *figures, values(rng, *x.shape), kind, rng.random() < 0.7, *gradients


def any_shape(rng, least=0):
    lengths = [size(rng, 9) for _ in range(rng.integers(least, 6))]
    for axis in rng.permutation(len(lengths))[:2]:
        lengths[axis] = size(rng)
    return tuple(lengths)


def broadcast_from(rng, shape):
    return tuple(1 if rng.random() < 0.3 else length for length in shape[pick(rng, [0, 0, 1, len(shape)]) :])


def unary(rng):
    shape = table_shape(rng)
    kind = pick(rng, list(UNARY))
    scale = pick(rng, [0.01, 1, 4] if kind == "exp" else [0.01, 1, 50, 1e4])
    return "unary", arguments_of(rng, kind, shape) * np.float32(scale), kind, output(*shape)


def unary_backward(rng):
    shape = table_shape(rng)
    kind = pick(rng, list(UNARY))
    return "unary_backward", activated(rng, kind, *shape), values(rng, *shape), kind, output(*shape)


def binary(rng):
    shape = any_shape(rng)
    kind = pick(rng, list(BINARY))
    a, b = (np.array(values(rng, *broadcast_from(rng, shape)).round(1)) for _ in range(2))
    a = np.array(abs(a) + 0.5) if kind == "power" else a
    b = np.array(abs(b) + 0.5) if kind == "divide" else b
    activation = pick(rng, FUSABLE) if kind == "add" else "linear"
    return "binary", a, b, kind, activation, output(*np.broadcast_shapes(a.shape, b.shape))


def reduce(rng):
    shape = pick(rng, [1, size(rng, 9)]), size(rng) * pick(rng, [1, 1, 70]), pick(rng, [1, size(rng)])
    return "reduce", values(rng, *shape), pick(rng, ["add", "maximum", "minimum"]), 0.5, output(*shape[::2])


def copy(rng):
    def placed(shape, shuffled):
        """A buffer, and a view of this shape among its values."""
        order = rng.permutation(len(shape)) if shuffled else np.arange(len(shape))
        steps = [pick(rng, [1, 1, 1, 1, 2, -1]) for _ in shape]
        whole = values(rng, *(shape[axis] * abs(steps[axis]) + pick(rng, [0, 0, 1]) for axis in order))
        part = whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
        return whole, View((part.ctypes.data - whole.ctypes.data) // 4, tuple(stride // 4 for stride in part.strides))

    shape = any_shape(rng, 1)[-4:]
    x, source = placed(shape, rng.random() < 0.6)
    out, target = placed(shape, False)
    source = source._replace(strides=tuple(stride if rng.random() < 0.85 else 0 for stride in source.strides))
    return "copy", x, source, shape, target, out


def matmul(rng):
    rows, depth, columns = dense_shapes(rng)
    batch = [size(rng, 2 if max(rows, depth, columns) > 100 else 5) for _ in range(rng.integers(3))]
    turn_a, turn_b = (bool(flag) for flag in rng.integers(2, size=2))
    a = values(rng, *broadcast_from(rng, batch), *((depth, rows) if turn_a else (rows, depth)))
    b = values(rng, *broadcast_from(rng, batch), *((columns, depth) if turn_b else (depth, columns)))
    return "matmul", a, b, turn_a, turn_b, output(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)


def take(rng):
    outer = size(rng, 9)
    length = size(rng)
    width = size(rng)
    picks = size(rng)
    indices = rng.integers(-length, length, picks, np.int32)
    return "take", values(rng, outer, length, width), indices, output(outer, picks, width)


def scatter_add(rng):
    _, x, indices, out = take(rng)
    indices[0] = pick(rng, [0, x.shape[1], -(2**31)])
    return "scatter_add", values(rng, *out.shape), indices, output(*x.shape)


def cast(rng):
    x = (100 * values(rng, size(rng) * 50)).round(1)
    return pick(rng, [("cast", x, np.zeros(x.shape, np.int32)), ("cast", x.astype(np.int32), output(*x.shape))])


def gather(rng):
    samples = rng.integers(256, size=(size(rng), size(rng))).astype(pick(rng, [np.float32, np.uint8, np.int32]))
    rows = rng.integers(len(samples), size=size(rng), dtype=np.int32)
    return "gather", samples, rows, output(len(rows), samples.shape[1])


def augment(rng):
    x = rng.random((size(rng, 9), size(rng, 20), size(rng, 20), pick(rng, [1, 3, 18])), np.float32)
    rows = np.tile(np.float32(UNCHANGED), (len(x), 1))
    for row in rows:  # sixteenths are exact, so no rounding decides what lies inside
        row[[2, 5]] = rng.integers(-3, 4, 2)
        if rng.random() < 0.5:
            row[4:6] = -1, x.shape[2] - 1 + row[5]
        if rng.random() < 0.6:
            row[:9] += rng.integers(-6, 7, 9) / 16
            row[9:] = np.sort(rng.integers(22, size=(2, 2)), axis=0).ravel()
    return "augment", x, rows, rng.random() < 0.7, rng.random() < 0.4, output(*x.shape)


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
    target = rng.random(shape, np.float32)
    weights = maybe(rng, rng.random(shape[0], np.float32))
    return "loss", kind, 3 * values(rng, *shape), target, weights, 0.25, output()


def loss_backward(rng):
    _, kind, y, *rest, _ = loss(rng)
    return "loss_backward", kind, y, *rest, np.array(1.5, np.float32), output(*y.shape)


def top_mask(rng):
    shape = size(rng), size(rng)
    return "top_mask", values(rng, *shape).round(), size(rng, shape[1]), output(*shape)


def fill(rng):
    return "fill", 2.5, output(*table_shape(rng))


def take_row(rng):
    table = rng.integers(-(2**31), 2**31, (size(rng), size(rng)), np.int32)
    return "take_row", table, rng.integers(len(table), size=1, dtype=np.int32), np.zeros_like(table[0])


def append(rng):
    return "append", np.array(0.5, np.float32), rng.integers(5, size=1, dtype=np.int32), values(rng, 5)


def add_squares(rng):
    return "add_squares", values(rng, *table_shape(rng)), np.array(2, np.float32)


def clip_factor(rng):
    return "clip_factor", np.array(4 * rng.random(), np.float32), 1.0, output()


def blend(rng):
    shape = table_shape(rng)
    return "blend", values(rng, *shape), np.float32([0.1]), values(rng, *shape)


def update(rng):
    penalties = [pick(rng, [0, 0, 0.1]) for _ in range(3)]
    how = Update(pick(rng, RULES), 0.9, 0.99, 1e-8, *penalties, pick(rng, [1, 0.3]))
    shape = table_shape(rng)
    dw, w, mean, square = values(rng, 4, *shape)
    return "update", how, np.array([0.1, 2, 3], np.float32), np.array(0.5, np.float32), dw, w, mean, abs(square)


def recur(rng):
    cell = pick(rng, list(CELLS))
    batch = size(rng, 33)
    length = size(rng, 9)
    width = size(rng)
    wide = CELLS[cell] * width
    mask = pick(rng, [None, (rng.random((batch, length)) < 0.7).astype(np.float32)])
    weights = values(rng, width, wide) / np.float32(width**0.5), maybe(rng, values(rng, wide))
    results = (output(batch, length, own) for own in (width, wide, width))
    return "recur", cell, values(rng, batch, length, wide), *weights, mask, rng.random() < 0.5, *results


def recur_backward(rng):
    _, *arguments = recur(rng)
    Backend().recur(*arguments)
    cell, x, w, _, mask, reverse, y, gates, kept = arguments
    gradients = output(*x.shape), output(*x.shape) if cell == "gru" else None
    return "recur_backward", cell, w, mask, reverse, y, gates, kept, values(rng, *y.shape), *gradients


def add_rows(rng):
    shape = table_shape(rng)
    picks = size(rng) * pick(rng, [1, 50])
    indices = rng.integers(-1, shape[0] + 1, picks, np.int32)
    return "add_rows", values(rng, picks, shape[1]), indices, values(rng, *shape), np.zeros(shape[0], np.float32)


def update_rows(rng):
    _, how, coefficients, factor, *buffers = update(rng)
    used = (rng.random(len(buffers[0])) < pick(rng, [0.02, 0.5, 1])).astype(np.float32)
    return "update_rows", how, coefficients, factor, used, *buffers


CASES = [
    unary, unary_backward, binary, reduce, copy, matmul, take, scatter_add, cast, fill, take_row, append, gather,
    augment, dense, dense_backward, convolve, convolve_with_winners, convolve_backward, max_pool, max_pool_backward,
    sum_pool, spread, moments, normalize, normalize_backward, dropout, softmax, softmax_backward, loss, loss_backward,
    top_mask, add_squares, clip_factor, blend, update, recur, recur_backward, add_rows, update_rows,
]  # fmt: skip


def guarded(backend, array):
    """A copy of `array` between two zones of NaN, which a stray read drags in and a stray write changes."""
    zone = np.full(GUARD, np.nan, np.float32).view(array.dtype)
    whole = backend.from_numpy(np.concatenate([zone, array.ravel(), zone]))
    return whole[len(zone) : -len(zone)].reshape(array.shape), whole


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
            guard = 4 * GUARD // found.itemsize
            zones = np.concatenate([found[:guard], found[-guard:]]).view(np.float32)
            assert np.isnan(zones).all(), f"{call} wrote outside argument {index}"
            error = np.abs(found[guard:-guard] - expected.ravel()).max()
            allowed = tolerance * max(np.abs(expected).max(), 0.5) if expected.dtype == np.float64 else 0
            assert error <= allowed, f"{call}: argument {index} is off by {error:.3g}, more than {allowed:.3g}"
