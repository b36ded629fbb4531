"""Layers with several inputs. In a config, `from` names them; a single name means the layer above and that one."""

import functools
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from netapix.autograd import joins
from netapix.autograd.tensor import Tensor
from netapix.errors import ShapeError
from netapix.nn.keys import Choice, key
from netapix.nn.layer import Context, Layer, activation_key, layer
from netapix.spec import Spec


def common_spec(inputs: tuple[Spec, ...]) -> Spec:
    """The shape that all the inputs share. A vector fits anything of its size, and the other inputs must agree."""
    if len({x for x in inputs if not x.is_vector}) > 1 or len({x.size for x in inputs}) > 1:
        raise ShapeError(f"its inputs must have one shape, but they are {' and '.join(map(str, inputs))}")
    return max(inputs, key=lambda x: len(x.shape))


@layer  # only for a class that declares keys; it is `section` that registers a layer
class _Join(Layer):
    arity: ClassVar[tuple[int, float]] = 2, math.inf

    activation: str = activation_key()


class _ElementwiseJoin(_Join):
    """The base of the joins that combine their inputs value by value, with broadcasting."""

    keeps_size: ClassVar[bool] = True

    @property
    def any_length(self) -> bool:
        return True

    def output_spec(self, *inputs: Spec) -> Spec:
        try:
            return common_spec(inputs)
        except ShapeError as error:
            try:
                return Spec.of(*np.broadcast_shapes(*(x.shape for x in inputs)))
            except ValueError:
                raise ShapeError(f"{error}, which do not broadcast either") from None

    def _align(self, output: Spec, inputs: tuple[Tensor, ...]) -> Iterator[Tensor]:
        """Each input, reshaped so that it broadcasts against the output on the axes after the batch axis."""
        for x in inputs:
            sample_shape = x.shape[1:]
            if math.prod(sample_shape) == output.size:
                yield x.reshape(len(x), *output.shape)
            else:
                leading_ones = (1,) * (len(output.shape) - len(sample_shape))
                yield x.reshape(len(x), *leading_ones, *sample_shape)


class Add(_ElementwiseJoin):
    """The sum of its inputs. They broadcast: a vector of channels, or an axis of length 1, is repeated to fit."""

    section: ClassVar[str] = "add"
    activates: ClassVar[bool] = True

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        *leading, last = self._align(context.output, inputs)  # the activation is fused into the last addition
        return joins.add(functools.reduce(joins.add, leading), last, context.activation)


class Multiply(_ElementwiseJoin):
    """The product of its inputs, value by value. They broadcast as for `[add]`."""

    section: ClassVar[str] = "multiply"

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return functools.reduce(joins.multiply, self._align(context.output, inputs))


class Average(_ElementwiseJoin):
    """The mean of its inputs."""

    section: ClassVar[str] = "average"

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        total = functools.reduce(joins.add, self._align(context.output, inputs))
        return total * (1 / len(inputs))


@layer
class Concat(_Join):
    """Its inputs one after another. Images and sequences join by channel, or flattened beside a vector."""

    section: ClassVar[str] = "concat"

    _: KW_ONLY
    along: str = key(
        Choice("channels", "values"), "`values` flattens images, which may then differ in size.", "channels"
    )

    def output_spec(self, *inputs: Spec) -> Spec:
        if self.along == "values" or any(x.is_vector for x in inputs):
            return Spec.of(sum(x.size for x in inputs))
        if len({x.shape[:-1] for x in inputs}) > 1:
            raise ShapeError(
                f"{inputs[0].kind}s of {' and '.join(map(str, inputs))} differ in size; "
                "pool or upsample one, or set along=values"
            )
        return inputs[0].with_channels(sum(x.channels for x in inputs))

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        if context.output.is_vector:
            return joins.concat([x.flatten() for x in inputs])
        return joins.concat(inputs)


class Outer(_Join):
    """Every product of a value of `a` with a value of `b`: a[i]·b[j] lies at j·len(a) + i."""

    section: ClassVar[str] = "outer"
    arity: ClassVar[tuple[int, float]] = 2, 2

    def output_spec(self, *inputs: Spec) -> Spec:
        return Spec.of(inputs[0].size * inputs[1].size)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return joins.outer(*inputs)
