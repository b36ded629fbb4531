"""`Executor`: the one forward pass over a graph, which training, inference and export all use.

A vertex is one use of a layer in the graph, and its slots hold that layer's weights. Where sequences are padded to one
length, a mask, [sample, position], is 0 on the padding. It passes from layer to layer, and keeps those values at 0.
The exception is a text encoder's *variable* vertices, which `padding.py` describes.
"""

from collections.abc import Mapping, Sequence

from netapix.autograd.activations import activate
from netapix.autograd.quantization import quantizing
from netapix.autograd.sequences import padding_mask
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.types import INTEGER_PRECISIONS, Array
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Context
from netapix.nn.padding import pad_positions
from netapix.nn.quantization import constant_weights, quantizable_vertices
from netapix.nn.schedule import LayerCall, build_schedule
from netapix.spec import Spec


class Executor:
    """Runs a graph's layers from some of its vertices to others, and caches the schedule for each such request."""

    def __init__(self, graph: Graph, precision: str = "float32") -> None:
        self.graph = graph
        self.precision = precision
        self.quantizable = quantizable_vertices(graph) if precision in INTEGER_PRECISIONS else set()
        # The layers that add a term to the loss, such as for sparsity.
        self.penalty_vertices = tuple(vertex for vertex, layer in graph.layers.items() if layer.penalises)
        self._has_padding = any(layer.finds_padding for layer in graph.layers.values())
        self._variable = graph.variable_vertices()
        self._schedules: dict[tuple[tuple[Vertex, ...], ...], list[LayerCall]] = {}

    def run(
        self, inputs: Mapping[Vertex, Tensor], outputs: Sequence[Vertex], training: bool,
        rng_key: Array | None = None, logits_vertex: Vertex | None = None, is_mirrored: bool = False,
        keep_trimmed: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
        """The values at `outputs`, and the penalties that the layers on the way add to the loss.

        The value at `logits_vertex` is returned without its activation. `is_mirrored` marks the extra pass on
        flipped images that a `Mirror` layer averages with. `rng_key` seeds dropout. With `keep_trimmed`, a variable
        output is only as long as the texts that were fed.
        """
        values = dict(inputs)
        logits: dict[Vertex, Tensor] = {}
        masks = {vertex: padding_mask(x) for vertex, x in inputs.items() if vertex in self._variable}
        penalties: list[Tensor] = []

        for call in self._schedule(inputs, outputs):
            vertex = call.vertex
            layer = call.layer
            replay.state.label = call.title  # names the kernel calls that follow, for `--profile`
            layer_inputs, input_mask = self._inputs_of(vertex, values, masks)
            is_variable = vertex in self._variable
            context = Context(
                weights={role: slot.parameter for role, slot in vertex.slots.items()},
                activation="linear" if vertex is logits_vertex else layer.activation,
                training=training,
                rng_key=rng_key if layer.random else None,
                vertex_index=vertex.index,
                output=Spec.of(layer_inputs[0].shape[1], vertex.spec.channels) if is_variable else vertex.spec,
                penalties=penalties,
                mask=input_mask,
            )

            can_mirror = not (training or is_mirrored) and self.graph.input in inputs
            if layer.needs_mirrored_input and can_mirror:
                layer_inputs += self._run_mirrored(inputs[self.graph.input], vertex.sources)
            if vertex in self.quantizable:
                with quantizing(constant_weights(vertex, self.precision, training)):
                    y = call.forward(context, *layer_inputs)
            else:
                y = call.forward(context, *layer_inputs)
            del layer_inputs  # so that the next layer can reuse their memory
            if not layer.activates:  # else its kernel has applied the activation
                y = activate(y, context.activation)

            if self._has_padding:
                mask = layer.output_mask(context.mask, values[vertex.sources[0]], context.output)
                if mask is not None:
                    y = y if is_variable else _zero_padding(y, mask)
                    masks[vertex] = mask
            if vertex is logits_vertex:
                logits[vertex] = y
                if self.penalty_vertices:  # a penalty may follow, and takes the activated values
                    y = activate(y, layer.activation)

            for source in call.last_uses:
                del values[source]
            values[vertex] = y

        results = []
        for vertex in outputs:
            y = logits[vertex] if vertex in logits else values[vertex]
            if vertex in self._variable:
                y = _zero_padding(y, masks[vertex])
                y = y if keep_trimmed else pad_positions(y, vertex.shape[0])
            results.append(y)
        return results, penalties

    def _inputs_of(
        self, vertex: Vertex, values: Mapping[Vertex, Tensor], masks: Mapping[Vertex, Tensor]
    ) -> tuple[list[Tensor], Tensor | None]:
        """A layer's inputs, and the padding mask of the first that has one."""
        inputs = []
        first_mask = None
        for source in vertex.sources:
            x = _isolate(values[source])
            mask = masks.get(source)
            if source in self._variable and vertex not in self._variable:
                x = _zero_padding(x, masks[source])
                drops_positions = self.graph.layers[vertex].any_length and vertex.size == source.spec.channels
                if not drops_positions:
                    x = pad_positions(x, source.shape[0])
                    mask = pad_positions(masks[source], source.shape[0])
            inputs.append(x)
            first_mask = mask if first_mask is None else first_mask
        return inputs, first_mask

    def _schedule(self, inputs: Mapping[Vertex, Tensor], outputs: Sequence[Vertex]) -> list[LayerCall]:
        cache_key = (tuple(inputs), tuple(outputs))
        if cache_key not in self._schedules:
            self._schedules[cache_key] = build_schedule(self.graph, set(inputs), set(outputs))
        return self._schedules[cache_key]

    def _run_mirrored(self, images: Tensor, outputs: Sequence[Vertex]) -> list[Tensor]:
        """The values at `outputs` for the images flipped left to right."""
        values, _ = self.run({self.graph.input: images[:, :, ::-1]}, outputs, training=False, is_mirrored=True)
        return values


def _zero_padding(x: Tensor, mask: Tensor) -> Tensor:
    return x.apply_mask(mask.reshape(*mask.shape, 1))


def _isolate(x: Tensor) -> Tensor:
    """A tensor that a layer's `+=` can change without reaching the value's other users.

    Outside the autograd graph, `+=` swaps the buffer of the tensor object itself. Inside it, `+=` makes a new tensor.
    """
    return x if x.requires_grad else x.detach()
