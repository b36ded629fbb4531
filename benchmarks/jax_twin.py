"""A netapix network's training step again in JAX, compiled whole, with its buffers donated."""

import functools

import jax
import jax.numpy as jnp


def make_step(model, settings):
    """Returns the starting state and `step(state, x, target) -> state, loss`."""
    graph = model.network.graph
    places = {slot: index for index, slot in enumerate(slot for slot in graph.owners() if slot.weight.trained)}
    start = [jnp.asarray(slot.value.numpy()) for slot in places]
    start = [weight.transpose(1, 2, 3, 0) if weight.ndim == 4 else weight for weight in start]

    def loss(weights, x, target):
        values = {graph.input: x}
        for vertex, layer in graph.layers.items():
            own = {role: weights[places[slot]] for role, slot in vertex.slots.items() if slot in places}
            y = _layer(layer, own, *(values[source] for source in vertex.sources)) + own.get("bias", 0)
            values[vertex] = jax.nn.relu(y) if layer.activation == "relu" else y
        y = values[graph.output].reshape(len(x), -1)
        target = target.reshape(len(x), -1)
        return (
            -(target * jax.nn.log_softmax(y)).sum(1).mean()
            if model.loss.kind == "entropy"
            else jnp.square(y - target).mean()
        )

    rate = settings.rate * (settings.batch if settings.learning == "gradient" else 1)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x, target):
        weights, means, squares, count = state
        value, gradients = jax.value_and_grad(loss)(weights, x, target)
        if settings.learning == "adam":
            means = jax.tree.map(lambda mean, g: 0.9 * mean + 0.1 * g, means, gradients)
            squares = jax.tree.map(lambda square, g: 0.999 * square + 0.001 * g * g, squares, gradients)
            gradients = jax.tree.map(
                lambda m, s: m / (1 - 0.9**count) / (jnp.sqrt(s / (1 - 0.999**count)) + 1e-8), means, squares
            )
        elif settings.momentum:
            gradients = means = jax.tree.map(lambda mean, g: settings.momentum * mean + g, means, gradients)
        return (jax.tree.map(lambda weight, g: weight - rate * g, weights, gradients), means, squares, count + 1), value

    return (start, jax.tree.map(jnp.zeros_like, start), jax.tree.map(jnp.zeros_like, start), jnp.float32(1)), step


def _layer(layer, weights, x, *others):
    match layer.section:
        case "connected":
            return x.reshape(len(x), -1) @ weights["weight"]
        case "convolutional":
            padding = [(side // 2 if layer.padding == "same" else layer.padding,) * 2 for side in layer.filter]
            return jax.lax.conv_general_dilated(
                x, weights["weight"], (layer.stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
        case "maxpool":
            window = 1, layer.size, layer.size, 1
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
        case "avgpool" if layer.size == "global":
            return x.mean((1, 2))
        case "batchnorm":
            return (x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * weights["gain"]
        case "add":
            return sum(others, x)
    raise NotImplementedError(f"the twin has no [{layer.section}]")
