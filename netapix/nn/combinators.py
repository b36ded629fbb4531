"""`Input`, `Residual` and the other templates (networks without weights yet) that are neither layers nor operators.

They only describe a structure, which `nn.placement` turns into layers. A `Chain` runs its operands in turn, a `Fork`
gives each the whole input, and a `Partition` gives each its own slice of the input.
"""

from collections.abc import Sequence

from netapix.autograd.operands import checked_int
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.layer import Layer
from netapix.nn.layers.joins import Add
from netapix.nn.template import Chain, Fork, Partition, Template
from netapix.nn.weights import Slot
from netapix.spec import Spec


class Input(Template):
    """States the shape at this point: `Input(784)`, `Input(rows, columns, channels)`, or
    `Input(positions, channels, sequence=True)`. It passes values on.
    """

    def __init__(self, *shape: int | Sequence[int], sequence: bool = False) -> None:
        arguments = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        sizes = tuple(checked_int(size, "a size") for size in arguments)
        allowed_ndims = (2,) if sequence else (1, 2, 3)
        if len(sizes) not in allowed_ndims:
            raise ShapeError(
                f"a sample is a vector, (rows, columns, channels) or, as a sequence, (positions, channels); not {sizes}"
            )
        is_grey_image = len(sizes) == 2 and not sequence
        self.spec = Spec.of(*sizes, 1) if is_grey_image else Spec.of(*sizes)

    @property
    def input_shape(self) -> Shape:
        return self.spec.shape

    def __repr__(self) -> str:
        sizes = ", ".join(map(str, self.spec.shape))
        return f"Input({sizes}, sequence=True)" if self.spec.is_sequence else f"Input({sizes})"


class Residual(Chain):
    """activation(x + f(x))"""

    def __init__(self, f: Template, activation: str = "linear") -> None:
        super().__init__("Residual", [f])
        self.add = Add(activation)  # with this, `nn.placement` makes the skip connection


class TiedDecoder(Template):
    """A decoder that shares its `weight` with an encoder. `code_spec` is the shape of the encoder's output."""

    def __init__(self, code_spec: Spec, weight: Slot, decoder: Layer) -> None:
        self.code_spec = code_spec
        self.weight = weight
        self.decoder = decoder

    @property
    def input_shape(self) -> Shape:
        return self.code_spec.shape

    def __repr__(self) -> str:
        return repr(self.decoder)


def mtensor(f: Template, g: Template) -> Template:
    """[f(x) ⊗ g(y), f(x), g(y)], where x and y are `f`'s and `g`'s slices of the input, and ⊗ is the outer product."""
    return Partition("mtensor", [f, g])


def join(layer: Layer, *branches: Template) -> Template:
    """layer(f(x), g(x), ...), for a layer with several inputs, such as `Reconstruct` or `Add("relu")`."""
    return Fork("join", branches, layer)
