"""Converts between a graph and *classic* layer headers: the `.npw` layout of the C program that netapix replaces.

The headers describe a plain chain of dense and convolutional layers. A *slot* holds one weight or bias tensor.
"""

from netapix.autograd.windows import padding_sides
from netapix.errors import ShapeError
from netapix.formats.npw import ACTIVATIONS, CONNECTED, CONVOLUTIONAL, LayerHeader
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.nn.placement import add_reshape
from netapix.spec import Spec


def graph_to_headers(graph: Graph) -> list[LayerHeader] | None:
    """The graph's headers, or None unless the C program would compute the same numbers from them."""
    headers = []
    for vertex, layer in graph.layers.items():
        header = _layer_to_header(vertex, layer)
        if header is None or vertex.sources[0].index != vertex.index - 1:
            return None
        headers.append(header)
    ends_at_last_layer = graph.output.index == len(headers)
    has_two_slots_per_layer = len(graph.owner_by_slot()) == 2 * len(headers)  # none is shared, and no bias is left out
    if ends_at_last_layer and has_two_slots_per_layer and not graph.input.spec.is_sequence:
        return headers
    return None


def _layer_to_header(vertex: Vertex, layer: Layer) -> LayerHeader | None:
    """A dense or convolutional layer's header, or None if the C program has no such layer."""
    if layer.activation not in ACTIVATIONS:
        return None
    activation = ACTIVATIONS.index(layer.activation)
    source = vertex.sources[0]
    if isinstance(layer, Connected) and not layer.transpose and layer.along == "values":
        return LayerHeader(CONNECTED, input_length=source.size, output_length=vertex.size, activation=activation)
    if not (isinstance(layer, Convolutional) and source.spec.is_image) or layer.groups > 1 or layer.dilation > 1:
        return None

    paddings = padding_sides(layer.padding, layer.window)
    if len(set(paddings)) > 1:
        return None
    in_height, in_width, in_channels = source.shape
    out_height, out_width, out_channels = vertex.shape
    return LayerHeader(
        CONVOLUTIONAL,
        input_width=in_width,
        input_height=in_height,
        input_depth=in_channels,
        output_width=out_width,
        output_height=out_height,
        output_length=vertex.size,
        activation=activation,
        filter_width=layer.window.width,
        filter_height=layer.window.height,
        padding=paddings[0],
        stride=layer.window.stride,
        filters=out_channels,
    )


def headers_to_graph(headers: list[LayerHeader]) -> Graph:
    """The chain of layers that the headers describe. Raises `ShapeError` or `ConfigError` if they are inconsistent."""
    graph = Graph(_input_spec(headers[0]))
    for number, header in enumerate(headers, start=1):
        activation = ACTIVATIONS[header.activation]
        source = graph.output
        if header.kind == CONNECTED:
            layer: Layer = Connected(header.output_length, activation)
            if source.size != header.input_length:
                raise ShapeError(f"layer {number} takes {header.input_length} values, but gets {source.size}")
            stored_shape: tuple[int, ...] = (header.output_length,)
        else:
            source = add_reshape(graph, source, _input_spec(header))
            layer = Convolutional(
                header.filters,
                size=None,
                activation=activation,
                width=header.filter_width,
                height=header.filter_height,
                stride=header.stride,
                padding=header.padding,
            )
            stored_shape = (header.output_height, header.output_width, header.filters)

        vertex = graph.add(layer, [source])
        if vertex.shape != stored_shape or vertex.size != header.output_length:
            raise ShapeError(f"layer {number} claims an output of {stored_shape}, but gives {vertex.shape}")
    return graph


def _input_spec(header: LayerHeader) -> Spec:
    if header.kind == CONNECTED:
        return Spec.of(header.input_length)
    return Spec.of(header.input_height, header.input_width, header.input_depth)
