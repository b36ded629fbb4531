"""Classic networks to and from the original's layer headers."""

from netapix.autograd.windows import sides
from netapix.errors import ShapeError
from netapix.formats.npw import ACTIVATIONS, CONNECTED, CONVOLUTIONAL, LayerHeader
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.nn.placement import reshaped
from netapix.spec import Spec


def headers_of(graph: Graph) -> list[LayerHeader] | None:
    """None unless the original would compute the same numbers from them."""
    headers = [_header(vertex, layer) for vertex, layer in graph.layers.items()]
    in_a_row = all(vertex.sources[0].index == vertex.index - 1 for vertex in graph.layers)
    chain = in_a_row and graph.output.index == len(headers) and not graph.input.spec.is_sequence
    unshared = len(graph.owners()) == 2 * len(headers)
    return [header for header in headers if header] if chain and unshared and all(headers) else None


def _header(vertex: Vertex, layer: Layer) -> LayerHeader | None:
    if layer.activation not in ACTIVATIONS:
        return None
    activation = ACTIVATIONS.index(layer.activation)
    source = vertex.sources[0]
    if isinstance(layer, Connected) and not layer.transpose and layer.along == "values":
        return LayerHeader(CONNECTED, input_length=source.size, output_length=vertex.size, activation=activation)
    if not (isinstance(layer, Convolutional) and source.spec.is_image) or layer.groups > 1 or layer.dilation > 1:
        return None
    height, width, depth = source.shape
    rows, columns, filters = vertex.shape
    window = layer.window
    padding, *others = sides(layer.padding, layer.window)
    if others != [padding] * 3:
        return None
    sizes = width, height, depth, columns, rows, -1, vertex.size
    return LayerHeader(CONVOLUTIONAL, *sizes, activation, window.width, window.height, padding, window.stride, filters)


def graph_of(headers: list[LayerHeader]) -> Graph:
    """Raises `ShapeError` or `ConfigError` if the headers contradict each other."""
    graph = Graph(_input(headers[0]))
    for number, header in enumerate(headers, start=1):
        activation = ACTIVATIONS[header.activation]
        source = graph.output
        if header.kind == CONNECTED:
            layer: Layer = Connected(header.output_length, activation)
            if source.size != header.input_length:
                raise ShapeError(f"layer {number} takes {header.input_length} values, but gets {source.size}")
        else:
            source = reshaped(graph, source, _input(header))
            layer = Convolutional(
                header.filters, None, activation,
                width=header.filter_width, height=header.filter_height, stride=header.stride, padding=header.padding,
            )  # fmt: skip
        vertex = graph.add(layer, [source])
        claimed = (
            (header.output_length,)
            if header.kind == CONNECTED
            else (header.output_height, header.output_width, header.filters)
        )
        if vertex.shape != claimed or vertex.size != header.output_length:
            raise ShapeError(f"layer {number} claims an output of {claimed}, but gives {vertex.shape}")
    return graph


def _input(header: LayerHeader) -> Spec:
    if header.kind == CONNECTED:
        return Spec.of(header.input_length)
    return Spec.of(header.input_height, header.input_width, header.input_depth)
