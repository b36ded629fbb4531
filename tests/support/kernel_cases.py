"""Random calls of every kernel, and a check of any backend against the float64 reference.

A case is a function of a random generator that returns a kernel's name and its arguments.
"""

import numpy as np

from netapix.backends.functions import ACTIVATIONS, BINARY, CELLS, FUSABLE, LOSSES, RULES, UNARY
from netapix.backends.reference import Backend
from netapix.backends.types import UNCHANGED, Loss, Update, View, Window

GUARD_SIZE = 96  # floats
EDGE_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 47, 48, 63, 64, 65, 100]


def random_size(rng, maximum=100):
    """A size from 1 to `maximum`, mostly near a multiple of a vector or a tile."""
    if rng.random() < 0.7:
        return int(rng.choice([edge for edge in EDGE_SIZES if edge <= maximum]))
    return int(rng.integers(1, maximum + 1))


def choice(rng, options):
    return options[rng.integers(len(options))]


def randn(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def nan_buffer(*shape):
    """An output, in which whatever the kernel leaves unwritten shows."""
    return np.full(shape, np.nan, np.float32)


def usually(rng, buffer):
    """The optional buffer, or sometimes None."""
    return buffer if rng.random() < 0.8 else None


def saved_for_backward(rng, function, *shape):
    """What a function saves for its backward pass."""
    x = function_inputs(rng, function, shape)
    return x if UNARY[function].saves == "input" else UNARY[function].value(x)


def function_inputs(rng, function, shape):
    """Random values in the function's domain."""
    x = 3 * randn(rng, *shape)
    return abs(x) + np.float32(0.01) if function in ("log", "sqrt") else x


def distinct_values(rng, *shape):
    """Values far enough apart that rounding never changes which is the largest."""
    return (rng.permutation(int(np.prod(shape))).reshape(shape) / np.prod(shape) - 0.5).astype(np.float32)


def dense_shapes(rng):
    is_large = rng.random() < 0.25
    return [
        choice(rng, [256, 300, 512, 777, 1024]) if is_large and rng.random() < 0.6 else random_size(rng)
        for _ in range(3)
    ]


def dense(rng):
    batch, inputs, outputs = dense_shapes(rng)
    batch = choice(rng, [batch, batch, 1400])
    w = randn(rng, inputs, outputs) / np.float32(inputs**0.5)
    return (
        "dense",
        randn(rng, batch, inputs),
        w,
        usually(rng, randn(rng, outputs)),
        choice(rng, FUSABLE),
        nan_buffer(batch, outputs),
    )


def dense_backward(rng):
    batch, inputs, outputs = dense_shapes(rng)
    activation = choice(rng, FUSABLE)
    batch = choice(rng, [batch, batch, 1400]) if inputs * outputs < 10**5 else batch
    x = randn(rng, batch, inputs)
    w = randn(rng, inputs, outputs)
    y = saved_for_backward(rng, activation, batch, outputs)
    gradients = [usually(rng, nan_buffer(*shape)) for shape in (x.shape, w.shape, (outputs,))]
    return "dense_backward", x, w, y, randn(rng, batch, outputs), activation, *gradients


def convolution_shapes(rng):
    while True:
        kernel_height = int(rng.integers(1, 8))
        kernel_width = int(rng.integers(1, 8))
        stride = choice(rng, [1, 1, 2, 3, 5])
        batch = choice(rng, [1, 1, 2, 3, 5, 8])
        channels = random_size(rng, 33)
        filters = random_size(rng, 70)
        groups = 1
        dilation = 1
        draw = rng.random()
        if draw < 0.35:  # where Winograd applies
            kernel_height = choice(rng, [3, 3, 4, 5])
            stride = 1
            channels = random_size(rng, 65)
            kernel_width = kernel_height
        elif draw < 0.5:  # depthwise
            groups = random_size(rng)
            channels = 1
            filters = 1
            dilation = choice(rng, [1, 1, 2])
        elif draw < 0.7:
            groups = random_size(rng, 5)
            channels = random_size(rng, 17)
            filters = random_size(rng, 24)
            dilation = choice(rng, [1, 2, 3])
        elif draw < 0.88:  # where blocked Winograd applies
            stride = choice(rng, [1, 2, 3])
            channels = 31 + random_size(rng, 110)
            filters = random_size(rng, 140)
            kernel_height, kernel_width = rng.integers(3, 3 * stride + 1, 2).tolist()
        window = Window(kernel_height, kernel_width, stride, int(rng.integers(4)), int(rng.integers(4)), dilation)
        height = random_size(rng, 40)
        width = random_size(rng, 40)
        extra = int(rng.integers(2))
        pool = choice(rng, [1, 1, 2, 3])
        rows = ((height + 2 * window.top + extra - window.extent().height) // stride + 1) // pool
        columns = ((width + 2 * window.left + extra - window.extent().width) // stride + 1) // pool
        if rows > 0 and columns > 0:
            x = randn(rng, batch, height, width, groups * channels)
            w = randn(rng, groups * filters, kernel_height, kernel_width, channels)
            return x, w / np.float32(w[0].size ** 0.5), window, pool, (batch, rows, columns, len(w))


def convolve(rng):
    x, w, window, pool, shape = convolution_shapes(rng)
    return (
        "convolve",
        x,
        w,
        usually(rng, randn(rng, len(w))),
        window,
        choice(rng, FUSABLE),
        pool,
        nan_buffer(*shape),
        None,
    )


def convolve_with_argmax(rng):
    """A 1x1 identity filter leaves distinct values distinct."""
    channels = random_size(rng, 40)
    pool = choice(rng, [2, 3])
    batch = random_size(rng, 5)
    x = distinct_values(rng, batch, pool + random_size(rng, 20), pool + random_size(rng, 20), channels)
    w = np.eye(channels, dtype=np.float32).reshape(channels, 1, 1, channels)
    shape = batch, x.shape[1] // pool, x.shape[2] // pool, channels
    return "convolve", x, w, randn(rng, channels), Window(1, 1, 1), "relu", pool, nan_buffer(*shape), nan_buffer(*shape)


def convolve_backward(rng):
    x, w, window, pool, shape = convolution_shapes(rng)
    activation = choice(rng, FUSABLE)
    argmax = rng.integers(pool * pool, size=shape).astype(np.float32) if pool > 1 else None
    gradients = [usually(rng, nan_buffer(*gradient_shape)) for gradient_shape in (x.shape, w.shape, (len(w),))]
    y = saved_for_backward(rng, activation, *shape)
    dy = randn(rng, *shape)
    return "convolve_backward", x, w, y, argmax, dy, window, activation, pool, *gradients


def pool_shapes(rng):
    kernel_height, kernel_width, stride = rng.integers(1, 5, 3).tolist()
    top, bottom = rng.integers(choice(rng, [1, kernel_height]), size=2).tolist()
    left, right = rng.integers(choice(rng, [1, kernel_width]), size=2).tolist()
    batch = random_size(rng, 9)
    height = random_size(rng, 20) - 1 + kernel_height
    width = random_size(rng, 20) - 1 + kernel_width
    channels = random_size(rng, 40)
    pooled_height = (height + top + bottom - kernel_height) // stride + 1
    pooled_width = (width + left + right - kernel_width) // stride + 1
    pooled_shape = (batch, pooled_height, pooled_width, channels)
    return (batch, height, width, channels), pooled_shape, Window(kernel_height, kernel_width, stride, top, left)


def max_pool(rng):
    shape, pooled_shape, window = pool_shapes(rng)
    return (
        "max_pool",
        randn(rng, *shape).round(),
        window,
        nan_buffer(*pooled_shape),
        usually(rng, nan_buffer(*pooled_shape)),
    )


def max_pool_backward(rng):
    shape, pooled_shape, window = pool_shapes(rng)
    argmax = rng.integers(window.height * window.width, size=pooled_shape).astype(np.float32)
    return "max_pool_backward", argmax, randn(rng, *pooled_shape), window, nan_buffer(*shape)


def sum_pool(rng):
    shape, pooled_shape, window = pool_shapes(rng)
    return "sum_pool", randn(rng, *shape), window, 0.3, nan_buffer(*pooled_shape)


def sum_unpool(rng):
    shape, pooled_shape, window = pool_shapes(rng)
    return "sum_unpool", randn(rng, *pooled_shape), window, 0.3, nan_buffer(*shape)


def matrix_shape(rng):
    return random_size(rng) * choice(rng, [1, 1, 30]), random_size(rng)


def batch_statistics(rng):
    rows, channels = matrix_shape(rng)
    x = randn(rng, rows + 1, channels) + np.float32(choice(rng, [0, 300]))
    return (
        "batch_statistics",
        x,
        nan_buffer(channels),
        nan_buffer(channels),
        randn(rng, channels),
        abs(randn(rng, channels)),
    )


def normalize(rng):
    shape = matrix_shape(rng)
    mean, variance, gain, bias = randn(rng, 4, shape[1])
    return (
        "normalize",
        randn(rng, *shape),
        mean,
        abs(variance) + 1,
        gain,
        bias,
        0.01,
        choice(rng, list(ACTIVATIONS)),
        nan_buffer(*shape),
    )


def normalize_backward(rng):
    _, x, mean, variance, gain, bias, epsilon, activation, dx = normalize(rng)
    channels = x.shape[1]
    if activation in ("relu", "leaky", "relu6", "hardsigmoid", "hardswish"):  # keep clear of the corners
        x = x.round(1) + np.float32(0.05)
        mean, variance, gain, bias = np.outer([0, 0.99, 1, 0], np.ones(channels)).astype(np.float32)
    gradients = (usually(rng, dx), nan_buffer(channels), nan_buffer(channels))
    dy = randn(rng, *x.shape)
    uses_batch_statistics = rng.random() < 0.7
    layer = (mean, variance, gain, bias, epsilon)
    return "normalize_backward", x, *layer, dy, activation, uses_batch_statistics, *gradients


def random_shape(rng, min_ndim=0):
    lengths = [random_size(rng, 9) for _ in range(rng.integers(min_ndim, 6))]
    for axis in rng.permutation(len(lengths))[:2]:
        lengths[axis] = random_size(rng)
    return tuple(lengths)


def broadcastable_shape(rng, shape):
    return tuple(1 if rng.random() < 0.3 else length for length in shape[choice(rng, [0, 0, 1, len(shape)]) :])


def unary(rng):
    shape = matrix_shape(rng)
    function = choice(rng, list(UNARY))
    scale = choice(rng, [0.01, 1, 4] if function == "exp" else [0.01, 1, 50, 1e4])
    return "unary", function_inputs(rng, function, shape) * np.float32(scale), function, nan_buffer(*shape)


def unary_backward(rng):
    shape = matrix_shape(rng)
    function = choice(rng, list(UNARY))
    return "unary_backward", saved_for_backward(rng, function, *shape), randn(rng, *shape), function, nan_buffer(*shape)


def binary(rng):
    shape = random_shape(rng)
    function = choice(rng, list(BINARY))
    a = np.array(randn(rng, *broadcastable_shape(rng, shape)).round(1))
    b = np.array(randn(rng, *broadcastable_shape(rng, shape)).round(1))
    a = np.array(abs(a) + 0.5) if function == "power" else a
    b = np.array(abs(b) + 0.5) if function == "divide" else b
    activation = choice(rng, FUSABLE) if function == "add" else "linear"
    return "binary", a, b, function, activation, nan_buffer(*np.broadcast_shapes(a.shape, b.shape))


def reduce(rng):
    shape = (
        choice(rng, [1, random_size(rng, 9)]),
        random_size(rng) * choice(rng, [1, 1, 70]),
        choice(rng, [1, random_size(rng)]),
    )
    return "reduce", randn(rng, *shape), choice(rng, ["add", "maximum", "minimum"]), 0.5, nan_buffer(*shape[::2])


def copy(rng):
    def random_view(shape, is_permuted):
        """A buffer, and a view of this shape among its values."""
        order = rng.permutation(len(shape)) if is_permuted else np.arange(len(shape))
        steps = [choice(rng, [1, 1, 1, 1, 2, -1]) for _ in shape]
        storage = randn(rng, *(shape[axis] * abs(steps[axis]) + choice(rng, [0, 0, 1]) for axis in order))
        selection = storage.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
        offset = (selection.ctypes.data - storage.ctypes.data) // storage.itemsize
        return storage, View(offset, tuple(stride // storage.itemsize for stride in selection.strides))

    shape = random_shape(rng, 1)[-4:]
    x, source = random_view(shape, rng.random() < 0.6)
    out, target = random_view(shape, False)
    source = source._replace(strides=tuple(stride if rng.random() < 0.85 else 0 for stride in source.strides))
    return "copy", x, source, shape, target, out


def matmul(rng):
    rows, depth, columns = dense_shapes(rng)
    batch = [random_size(rng, 2 if max(rows, depth, columns) > 100 else 5) for _ in range(rng.integers(3))]
    transpose_a, transpose_b = rng.integers(2, size=2).astype(bool).tolist()
    a = randn(rng, *broadcastable_shape(rng, batch), *((depth, rows) if transpose_a else (rows, depth)))
    b = randn(rng, *broadcastable_shape(rng, batch), *((columns, depth) if transpose_b else (depth, columns)))
    return (
        "matmul",
        a,
        b,
        transpose_a,
        transpose_b,
        nan_buffer(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns),
    )


def take(rng):
    outer = random_size(rng, 9)
    length = random_size(rng)
    width = random_size(rng)
    index_count = random_size(rng)
    indices = rng.integers(-length, length, index_count, np.int32)
    return "take", randn(rng, outer, length, width), indices, nan_buffer(outer, index_count, width)


def scatter_add(rng):
    _, x, indices, out = take(rng)
    indices[0] = choice(rng, [0, x.shape[1], -(2**31)])
    return "scatter_add", randn(rng, *out.shape), indices, nan_buffer(*x.shape)


def cast(rng):
    x = (100 * randn(rng, random_size(rng) * 50)).round(1)
    return choice(rng, [("cast", x, np.zeros(x.shape, np.int32)), ("cast", x.astype(np.int32), nan_buffer(*x.shape))])


def gather(rng):
    samples = rng.integers(256, size=(random_size(rng), random_size(rng))).astype(
        choice(rng, [np.float32, np.uint8, np.int32])
    )
    rows = rng.integers(len(samples), size=random_size(rng), dtype=np.int32)
    return "gather", samples, rows, nan_buffer(len(rows), samples.shape[1])


def augment(rng):
    x = rng.random(
        (random_size(rng, 9), random_size(rng, 20), random_size(rng, 20), choice(rng, [1, 3, 18])), np.float32
    )
    rows = np.tile(np.float32(UNCHANGED), (len(x), 1))
    for row in rows:  # sixteenths are exact, so no rounding decides what lies inside
        row[[2, 5]] = rng.integers(-3, 4, 2)
        if rng.random() < 0.5:
            row[4:6] = -1, x.shape[2] - 1 + row[5]
        if rng.random() < 0.6:
            row[:9] += rng.integers(-6, 7, 9) / 16
            row[9:] = np.sort(rng.integers(22, size=(2, 2)), axis=0).ravel()
    return "augment", x, rows, rng.random() < 0.7, rng.random() < 0.4, nan_buffer(*x.shape)


def dropout(rng):
    shape = matrix_shape(rng)
    key = np.array([rng.integers(-(2**31), 2**31), rng.integers(50)], np.int32)
    return "dropout", randn(rng, *shape), key, int(rng.integers(2**32)), choice(rng, [0.1, 0.5]), nan_buffer(*shape)


def softmax(rng):
    shape = matrix_shape(rng)
    return "softmax", randn(rng, *shape) * np.float32(choice(rng, [1, 100])) - 200, nan_buffer(*shape)


def softmax_backward(rng):
    shape = matrix_shape(rng)
    return "softmax_backward", abs(randn(rng, *shape)), randn(rng, *shape), nan_buffer(*shape)


def loss(rng):
    shape = matrix_shape(rng)
    settings = Loss(choice(rng, LOSSES), choice(rng, [0, 0.1]), choice(rng, [np.inf, 3.0]))
    target = rng.random(shape, np.float32)
    weights = usually(rng, rng.random(shape[0], np.float32))
    return "loss", settings, 3 * randn(rng, *shape), target, weights, 0.25, nan_buffer()


def loss_backward(rng):
    _, settings, y, *rest, _ = loss(rng)
    return "loss_backward", settings, y, *rest, np.array(1.5, np.float32), nan_buffer(*y.shape)


def top_k_mask(rng):
    shape = random_size(rng), random_size(rng)
    return "top_k_mask", randn(rng, *shape).round(), random_size(rng, shape[1]), nan_buffer(*shape)


def fill(rng):
    return "fill", 2.5, nan_buffer(*matrix_shape(rng))


def take_row(rng):
    table = rng.integers(-(2**31), 2**31, (random_size(rng), random_size(rng)), np.int32)
    return "take_row", table, rng.integers(len(table), size=1, dtype=np.int32), np.zeros_like(table[0])


def append(rng):
    return "append", np.array(0.5, np.float32), rng.integers(5, size=1, dtype=np.int32), randn(rng, 5)


def add_squares(rng):
    return "add_squares", randn(rng, *matrix_shape(rng)), np.array(2, np.float32)


def clip_factor(rng):
    return "clip_factor", np.array(4 * rng.random(), np.float32), 1.0, nan_buffer()


def blend(rng):
    shape = matrix_shape(rng)
    return "blend", randn(rng, *shape), np.float32([0.1]), randn(rng, *shape)


def update(rng):
    l1, l2, decay = (choice(rng, [0, 0, 0.1]) for _ in range(3))
    settings = Update(choice(rng, RULES), 0.9, 0.99, 1e-8, l1, l2, decay, lr_factor=choice(rng, [1, 0.3]))
    coefficients = np.array([0.1, 2, 3], np.float32)
    clip = np.array(0.5, np.float32)
    dw, w, moment1, moment2 = randn(rng, 4, *matrix_shape(rng))
    return "update", settings, coefficients, clip, dw, w, moment1, abs(moment2)


def rnn(rng):
    cell = choice(rng, list(CELLS))
    batch = random_size(rng, 33)
    length = random_size(rng, 9)
    hidden_size = random_size(rng)
    gates_size = CELLS[cell] * hidden_size
    mask = choice(rng, [None, (rng.random((batch, length)) < 0.7).astype(np.float32)])
    w = randn(rng, hidden_size, gates_size) / np.float32(hidden_size**0.5)
    b = usually(rng, randn(rng, gates_size))
    x = randn(rng, batch, length, gates_size)
    reverse = rng.random() < 0.5
    outputs = [nan_buffer(batch, length, size) for size in (hidden_size, gates_size, hidden_size)]
    return "rnn", cell, x, w, b, mask, reverse, *outputs


def rnn_backward(rng):
    _, *arguments = rnn(rng)
    Backend().rnn(*arguments)
    cell, x, w, _, mask, reverse, y, gates, saved = arguments
    dx = nan_buffer(*x.shape)
    dz = nan_buffer(*x.shape) if cell == "gru" else None
    return "rnn_backward", cell, w, mask, reverse, y, gates, saved, randn(rng, *y.shape), dx, dz


def add_rows(rng):
    shape = matrix_shape(rng)
    index_count = random_size(rng) * choice(rng, [1, 50])
    indices = rng.integers(-1, shape[0] + 1, index_count, np.int32)
    return "add_rows", randn(rng, index_count, shape[1]), indices, randn(rng, *shape), np.zeros(shape[0], np.float32)


def update_rows(rng):
    _, settings, coefficients, clip, dw, *state = update(rng)
    is_used = (rng.random(len(dw)) < choice(rng, [0.02, 0.5, 1])).astype(np.float32)
    return "update_rows", settings, coefficients, clip, is_used, dw, *state


CASES = [
    unary, unary_backward, binary, reduce, copy, matmul, take, scatter_add, cast, fill, take_row, append, gather,
    augment, dense, dense_backward, convolve, convolve_with_argmax, convolve_backward, max_pool, max_pool_backward,
    sum_pool, sum_unpool, batch_statistics, normalize, normalize_backward, dropout, softmax, softmax_backward, loss,
    loss_backward, top_k_mask, add_squares, clip_factor, blend, update, rnn, rnn_backward, add_rows, update_rows,
]  # fmt: skip


def copy_with_guards(backend, array):
    """A copy of `array` between two zones of NaN, and the storage of all three.

    A stray read drags a NaN in, and a stray write changes one.
    """
    zone = np.full(GUARD_SIZE, np.nan, np.float32).view(array.dtype)
    storage = backend.from_numpy(np.concatenate([zone, array.ravel(), zone]))
    return storage[len(zone) : -len(zone)].reshape(array.shape), storage


def check(backend, name, *arguments, tolerance=2e-5):
    """Run a kernel, and compare every buffer with the reference's, relative to that buffer's largest value."""
    reference_arguments = list(arguments)
    backend_arguments = list(arguments)
    storages = {}
    for index, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray):
            reference_arguments[index] = argument.astype(np.float64 if argument.dtype == np.float32 else argument.dtype)
            backend_arguments[index], storages[index] = copy_with_guards(backend, argument)
    getattr(Backend(), name)(*reference_arguments)
    getattr(backend, name)(*backend_arguments)

    call = f"{name}{tuple(getattr(argument, 'shape', argument) for argument in arguments)} on {backend.threads} threads"
    for index, storage in storages.items():
        values = backend.to_numpy(storage)
        guard_length = 4 * GUARD_SIZE // values.itemsize
        zones = np.concatenate([values[:guard_length], values[-guard_length:]]).view(np.float32)
        assert np.isnan(zones).all(), f"{call} wrote outside argument {index}"

        expected = reference_arguments[index]
        error = np.abs(values[guard_length:-guard_length] - expected.ravel()).max()
        allowed = tolerance * max(np.abs(expected).max(), 0.5) if expected.dtype == np.float64 else 0
        assert error <= allowed, f"{call}: argument {index} is off by {error:.3g}, more than {allowed:.3g}"
