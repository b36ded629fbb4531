"""`Executor`: the one forward pass over a graph, which training, inference and export all use.

A vertex is one use of a layer in the graph, and its slots hold that layer's weights. Where sequences are padded to one
length, a mask, [sample, position], is 0 on the padding. It passes from layer to layer, and keeps those values at 0.
"""

from collections.abc import Mapping, Sequence

from netapix.autograd.activations import activate
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.types import Array
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Context
from netapix.nn.schedule import LayerCall, build_schedule


class Executor:
    """Runs a graph's layers from some of its vertices to others, and caches the schedule for each such request."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # The layers that add a term to the loss, such as for sparsity.
        self.penalty_vertices = tuple(vertex for vertex, layer in graph.layers.items() if layer.penalises)
        self._has_padding = any(layer.finds_padding for layer in graph.layers.values())
        self._schedules: dict[tuple[tuple[Vertex, ...], ...], list[LayerCall]] = {}

    def run(
        self, inputs: Mapping[Vertex, Tensor], outputs: Sequence[Vertex], training: bool,
        rng_key: Array | None = None, logits_vertex: Vertex | None = None, is_mirrored: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
        """The values at `outputs`, and the penalties that the layers on the way add to the loss.

        The value at `logits_vertex` is returned without its activation. `is_mirrored` marks the extra pass on
        flipped images that a `Mirror` layer averages with. `rng_key` seeds dropout.
        """
        values = dict(inputs)
        logits: dict[Vertex, Tensor] = {}
        masks: dict[Vertex, Tensor] = {}
        penalties: list[Tensor] = []

        for call in self._schedule(inputs, outputs):
            vertex = call.vertex
            layer = call.layer
            replay.state.label = call.title  # names the kernel calls that follow, for `--profile`
            context = Context(
                weights={role: slot.parameter for role, slot in vertex.slots.items()},
                activation="linear" if vertex is logits_vertex else layer.activation,
                training=training,
                rng_key=rng_key if layer.random else None,
                vertex_index=vertex.index,
                output=vertex.spec,
                penalties=penalties,
                mask=_input_mask(vertex, masks),
            )

            layer_inputs = [_isolate(values[source]) for source in vertex.sources]
            can_mirror = not (training or is_mirrored) and self.graph.input in inputs
            if layer.needs_mirrored_input and can_mirror:
                layer_inputs += self._run_mirrored(inputs[self.graph.input], vertex.sources)
            y = call.forward(context, *layer_inputs)
            del layer_inputs  # so that the next layer can reuse their memory
            if not layer.activates:  # else its kernel has applied the activation
                y = activate(y, context.activation)

            if self._has_padding:
                mask = layer.output_mask(context.mask, values[vertex.sources[0]], vertex.spec)
                if mask is not None:
                    y = y.apply_mask(mask.reshape(*mask.shape, 1))
                    masks[vertex] = mask
            if vertex is logits_vertex:
                logits[vertex] = y
                if self.penalty_vertices:  # a penalty may follow, and takes the activated values
                    y = activate(y, layer.activation)

            for source in call.last_uses:
                del values[source]
            values[vertex] = y

        return [logits[vertex] if vertex in logits else values[vertex] for vertex in outputs], penalties

    def _schedule(self, inputs: Mapping[Vertex, Tensor], outputs: Sequence[Vertex]) -> list[LayerCall]:
        cache_key = (tuple(inputs), tuple(outputs))
        if cache_key not in self._schedules:
            self._schedules[cache_key] = build_schedule(self.graph, set(inputs), set(outputs))
        return self._schedules[cache_key]

    def _run_mirrored(self, images: Tensor, outputs: Sequence[Vertex]) -> list[Tensor]:
        """The values at `outputs` for the images flipped left to right."""
        values, _ = self.run({self.graph.input: images[:, :, ::-1]}, outputs, training=False, is_mirrored=True)
        return values


def _input_mask(vertex: Vertex, masks: Mapping[Vertex, Tensor]) -> Tensor | None:
    """The padding mask of the first of a vertex's inputs that has one."""
    for source in vertex.sources:
        if source in masks:
            return masks[source]
    return None


def _isolate(x: Tensor) -> Tensor:
    """A tensor that a layer's `+=` can change without reaching the value's other users.

    Outside the autograd graph, `+=` swaps the buffer of the tensor object itself. Inside it, `+=` makes a new tensor.
    """
    return x if x.requires_grad else x.detach()
