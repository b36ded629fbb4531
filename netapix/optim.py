"""Optimizers. `SGD`, `Adam`, `AdamW` and `RMSProp` have PyTorch's formulas and defaults, and `LBFGS` wraps SciPy's.

Unlike PyTorch's, Adam's bias correction counts the optimizer's steps, and not each parameter's own.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from netapix.autograd import versioning
from netapix.autograd.operands import cast_like
from netapix.autograd.sequences import RowGradient
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array, Shape, Update
from netapix.errors import ConfigError, missing_extra
from netapix.nn.weights import Parameter

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Gradient", "Optimizer", "RMSProp"]

# No limit on evaluations, and tolerances tighter than SciPy's defaults.
_LBFGS_OPTIONS = {"maxfun": 2**31 - 1, "ftol": 1e-12, "gtol": 1e-9}


class _OptimizerBase:
    """What `Optimizer` and `LBFGS` share: the parameters, each once."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list({id(parameter): parameter for parameter in parameters}.values())
        if not self.parameters:
            raise ConfigError("there is nothing to train: no layer has weights that are not frozen")
        if not all(isinstance(parameter, Tensor) for parameter in self.parameters):
            raise ConfigError("an optimizer takes tensors, such as those of module.parameters()")

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


class _Moments(NamedTuple):
    """An optimizer's state for one parameter."""

    first: Array  # the momentum buffer, or Adam's mean gradient
    second: Array  # the mean squared gradient


class Optimizer(_OptimizerBase):
    """Updates parameters from their `grad`; one without a gradient is left alone. `lr` may be changed at any time.

    `clip` limits the norm of all gradients together. Then l1·sign(w) + weight_decay·w is added to each.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, how: Update, clip: float | None) -> None:
        update = how  # the parameter's name has been released
        super().__init__(parameters)
        _check_hyperparameters(lr, update, clip)
        if len({(parameter.backend.xp, parameter.dtype) for parameter in self.parameters}) > 1:
            raise ConfigError("an optimizer's parameters must have one precision and be on one device")
        self.lr = lr
        self.steps = 0
        self._update = update
        self._max_norm = clip
        self._backend = self.parameters[0].backend
        self._dtype = self.parameters[0].dtype

        self._uses_first_moment = update.momentum != 0
        self._uses_second_moment = update.beta2 != 0
        self._moments = [self._new_moments(parameter.shape) for parameter in self.parameters]
        self._row_gradients: dict[int, RowGradient] = {}  # by the id of the embedding table
        self._clip_factor = self._zeros(())
        self._squared_norm = self._zeros(())
        self._backend.write(np.ones(()), self._clip_factor)

    def step(self) -> None:
        self.steps += 1
        (coefficients,) = self.coefficients(np.array([self.lr]), np.array([self.steps]))
        self.apply(self._backend.from_numpy(coefficients.astype(self._dtype)))

    def coefficients(self, rates: Array, steps: Array) -> Array:
        """The update kernel's arguments that change, with a row for each of `steps`, which count from 1.

        A row is the learning rate, then Adam's two bias corrections 1 / (1 - beta^step), or ones for other rules.
        """
        coefficients = np.ones((len(rates), 3))
        coefficients[:, 0] = rates
        if self._update.rule == "adam":
            betas = np.array([self._update.momentum, self._update.beta2])
            coefficients[:, 1:] /= 1 - betas ** steps[:, None]
        return coefficients

    def apply(self, coefficients: Array) -> None:
        """One update, with a row of `coefficients` on the device. It uploads nothing, so it can be replayed."""
        backend = self._backend
        versioning.bump_trained_version(parameter.buffer for parameter in self.parameters)
        gradients = [_gradient_buffer(parameter) for parameter in self.parameters]
        if any(parameter.backend.xp is not backend.xp for parameter in self.parameters):
            raise ConfigError("the parameters have moved to another device: make a new optimizer")

        if self._max_norm:
            backend.fill(0, self._squared_norm)
            for gradient in gradients:
                if gradient is not None:
                    backend.add_squares(gradient, self._squared_norm)
            backend.clip_factor(self._squared_norm, self._max_norm, self._clip_factor)

        for parameter, gradient, moments in zip(self.parameters, gradients, self._moments, strict=True):
            if gradient is None:
                continue
            update = _update_for(parameter, self._update)
            row_gradient = getattr(parameter, "row_gradient", None)
            if row_gradient is None:
                backend.update(update, coefficients, self._clip_factor, gradient, parameter.buffer, *moments)
            else:
                is_used = row_gradient.is_used
                backend.update_rows(
                    update, coefficients, self._clip_factor, is_used, gradient, parameter.buffer, *moments
                )

    @contextlib.contextmanager
    def sparse_updates(self) -> Iterator[None]:
        """A block in which only the rows of each `sparse` embedding table that a batch used are updated.

        There a table's gradient goes to a `RowGradient`, which also marks those rows, in place of `grad`.
        """
        tables = [parameter for parameter in self.parameters if isinstance(parameter, Parameter) and parameter.sparse]
        for table in tables:
            if id(table) not in self._row_gradients:
                self._row_gradients[id(table)] = RowGradient(self._zeros(table.shape), self._zeros(table.shape[:1]))
            table.row_gradient = self._row_gradients[id(table)]
        try:
            yield
        finally:
            for table in tables:
                table.row_gradient = None

    def state(self) -> list[Array]:
        """The buffers that later updates depend on, which a checkpoint must hold."""
        buffers = []
        for moments in self._moments:
            if self._uses_first_moment:
                buffers.append(moments.first)
            if self._uses_second_moment:
                buffers.append(moments.second)
        return buffers

    def _new_moments(self, shape: Shape) -> _Moments:
        return _Moments(self._zeros(shape, self._uses_first_moment), self._zeros(shape, self._uses_second_moment))

    def _zeros(self, shape: Shape, is_used: bool = True) -> Array:
        """A buffer of zeros on the device. `is_used` is False for a moment that the update rule does not need."""
        zeros = np.zeros(shape, self._dtype)
        if not is_used and self._backend.xp is np:
            return zeros  # np.zeros takes no memory until it is written, and a copy would
        return self._backend.from_numpy(zeros)


class Gradient(Optimizer):
    """Momentum SGD as in the original C program: delta = lr·gradient + momentum·delta, and w -= delta.

    Training from a config gives it the sum of the batch's gradients, and not their mean.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float = 1e-3, momentum: float = 0.0,
        *, weight_decay: float = 0.0, l1: float = 0.0, clip: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(parameters, lr, Update("gradient", momentum, l1=l1, l2=weight_decay), clip)


class SGD(Optimizer):
    """velocity = gradient + momentum·velocity, and w -= lr·velocity."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float = 1e-3, momentum: float = 0.0,
        *, weight_decay: float = 0.0, l1: float = 0.0, clip: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(parameters, lr, Update("sgd", momentum, l1=l1, l2=weight_decay), clip)


class Adam(Optimizer):
    """w -= lr·m / (√v + eps), where m and v are the bias-corrected running means of the gradient and its square."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        *, eps: float = 1e-8, weight_decay: float = 0.0, l1: float = 0.0, clip: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(parameters, lr, Update("adam", *betas, epsilon=eps, l1=l1, l2=weight_decay), clip)


class AdamW(Optimizer):
    """Adam with decoupled `weight_decay`. `l2` adds l2·w to the gradient, as `Adam`'s `weight_decay` does."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        *, eps: float = 1e-8, weight_decay: float = 0.01, l1: float = 0.0, l2: float = 0.0, clip: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(parameters, lr, Update("adam", *betas, epsilon=eps, l1=l1, l2=l2, decay=weight_decay), clip)


class RMSProp(Optimizer):
    """SGD on the gradient divided by the root of its running mean square."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float = 1e-2, alpha: float = 0.99,
        *, eps: float = 1e-8, momentum: float = 0.0, weight_decay: float = 0.0, l1: float = 0.0,
        clip: float | None = None,
    ) -> None:  # fmt: skip
        update = Update("rmsprop", momentum, beta2=alpha, epsilon=eps, l1=l1, l2=weight_decay)
        super().__init__(parameters, lr, update, clip)


class LBFGS(_OptimizerBase):
    """SciPy's L-BFGS over our gradients, remembering `history` steps. It needs the same loss at every call."""

    def __init__(
        self, parameters: Iterable[Tensor], history: int = 10, *, weight_decay: float = 0.0, l1: float = 0.0
    ) -> None:
        super().__init__(parameters)
        try:
            from scipy.optimize import minimize
        except ImportError:
            raise missing_extra("L-BFGS", "scipy", "lbfgs") from None
        self._scipy_minimize = minimize
        self._history_size = history

        # SciPy sees all the weights as one vector, so the penalties have a coefficient for each weight.
        sizes = [parameter.size for parameter in self.parameters]
        updates = [_update_for(parameter, Update("lbfgs", l1=l1, l2=weight_decay)) for parameter in self.parameters]
        self._split_points = np.cumsum(sizes)[:-1]
        self._l1 = np.repeat([update.l1 for update in updates], sizes)
        self._l2 = np.repeat([update.l2 for update in updates], sizes)

    def minimize(
        self,
        loss: Callable[[], Tensor | float],
        iterations: int = 100,
        after: Callable[[float], bool | None] | None = None,
    ) -> float:
        """Improve the weights until they stop improving, or for `iterations`, and return the last loss.

        `loss` returns a tensor; or it calls `backward` itself, perhaps chunk by chunk, and returns a number. `after`
        gets the loss after each iteration, and stops the search by returning True.
        """

        def objective(weights: Array) -> tuple[float, Array]:
            self._set_weights(weights)
            self.zero_grad()
            value = loss()
            if isinstance(value, Tensor):
                value.backward()
            gradient = self._flat_gradient() + self._l1 * np.sign(weights) + self._l2 * weights
            return float(value) + self._penalty(weights), gradient

        def callback(intermediate_result: dict[str, Array]) -> None:  # SciPy chooses what to pass by this name
            weights = intermediate_result["x"]
            self._set_weights(weights)
            if after is not None and after(float(intermediate_result["fun"]) - self._penalty(weights)):
                raise StopIteration

        flat_weights = [parameter.numpy().ravel() for parameter in self.parameters]
        initial_weights = np.concatenate(flat_weights).astype(np.float64)
        options = {"maxiter": iterations, "maxcor": self._history_size, **_LBFGS_OPTIONS}
        result = self._scipy_minimize(
            objective, initial_weights, jac=True, method="L-BFGS-B", callback=callback, options=options
        )
        self._set_weights(result.x)
        return float(result.fun) - self._penalty(result.x)

    def _flat_gradient(self) -> Array:
        gradients = [
            np.zeros(parameter.size) if parameter.grad is None else parameter.grad.numpy().ravel()
            for parameter in self.parameters
        ]
        return np.concatenate(gradients)

    def _penalty(self, weights: Array) -> float:
        return float((self._l1 * np.abs(weights) + self._l2 / 2 * weights * weights).sum())

    def _set_weights(self, weights: Array) -> None:
        for parameter, values in zip(self.parameters, np.split(weights, self._split_points), strict=True):
            parameter.data = values.reshape(parameter.shape)


def _check_hyperparameters(lr: float, update: Update, clip: float | None) -> None:
    _rule, *hyperparameters = update
    are_non_negative = lr >= 0 and min(*hyperparameters, clip or 0) >= 0
    betas_are_below_one = update.beta2 < 1 and (update.rule != "adam" or update.momentum < 1)
    if not (are_non_negative and betas_are_below_one):
        raise ConfigError("an optimizer's settings must not be negative, and its betas must be below 1")


def _gradient_buffer(parameter: Tensor) -> Array | None:
    """A parameter's gradient, if it has one. Users may assign `grad`, so it is checked before a kernel reads it."""
    row_gradient = getattr(parameter, "row_gradient", None)
    if row_gradient is not None:
        return row_gradient.values
    if parameter.grad is None:
        return None
    return cast_like(parameter, parameter.grad, "a gradient", parameter.shape).buffer


def _update_for(parameter: Tensor, update: Update) -> Update:
    """The optimizer's update, with any settings that the parameter overrides."""
    if not getattr(parameter, "decays", True):
        update = update._replace(l1=0.0, l2=0.0, decay=0.0)
    overrides = {name: getattr(parameter, name, None) for name in ("l1", "l2", "lr_factor")}
    return update._replace(**{name: value for name, value in overrides.items() if value is not None})
