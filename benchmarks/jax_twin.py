"""A netapix network's training step again in JAX, compiled whole, with its buffers donated."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp


class State(NamedTuple):
    weights: list
    first_moments: list  # Adam's, or the momentum
    second_moments: list
    step: jax.Array


def make_step(model, settings):
    """Returns the initial state and `step(state, x, target) -> state, loss`."""
    graph = model.network.graph
    slots = [slot for slot in graph.owner_by_slot() if slot.descriptor.trained]
    index_of = {slot: index for index, slot in enumerate(slots)}
    initial = [jnp.asarray(slot.parameter.numpy()) for slot in slots]
    initial = [weight.transpose(1, 2, 3, 0) if weight.ndim == 4 else weight for weight in initial]  # to HWIO

    def loss(weights, x, target):
        values = {graph.input: x}
        for vertex, layer in graph.layers.items():
            layer_weights = {role: weights[index_of[slot]] for role, slot in vertex.slots.items() if slot in index_of}
            inputs = [values[source] for source in vertex.sources]
            y = _layer(layer, layer_weights, *inputs) + layer_weights.get("bias", 0)
            values[vertex] = jax.nn.relu(y) if layer.activation == "relu" else y
        y = values[graph.output].reshape(len(x), -1)
        target = target.reshape(len(x), -1)
        if model.loss.kind == "entropy":
            return -(target * jax.nn.log_softmax(y)).sum(1).mean()
        return jnp.square(y - target).mean()

    rate = settings.learning_rate * (settings.batch if settings.learning == "gradient" else 1)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x, target):
        weights, first, second, count = state
        value, gradients = jax.value_and_grad(loss)(weights, x, target)
        updates = gradients
        if settings.learning == "adam":
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
            updates = jax.tree.map(
                lambda m, v: m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8), first, second
            )
        elif settings.momentum:
            first = jax.tree.map(lambda m, g: settings.momentum * m + g, first, gradients)
            updates = first
        weights = jax.tree.map(lambda weight, update: weight - rate * update, weights, updates)
        return State(weights, first, second, count + 1), value

    def zeros():
        return jax.tree.map(jnp.zeros_like, initial)

    return State(initial, zeros(), zeros(), jnp.float32(1)), step


def _layer(layer, weights, x, *more_inputs):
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
            return sum(more_inputs, x)
    raise NotImplementedError(f"the twin has no [{layer.section}]")
