"""Optimizers. Apart from `Gradient`, their formulas, defaults and argument names are PyTorch's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from netapix.autograd import changes
from netapix.autograd.operands import cast_like
from netapix.autograd.sequences import RowGradient
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array, Update
from netapix.errors import ConfigError, missing_extra
from netapix.nn.weights import Parameter

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Gradient", "Optimizer", "RMSProp"]


class _Holder:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list({id(parameter): parameter for parameter in parameters}.values())
        if not self.parameters:
            raise ConfigError("there is nothing to train: no layer has weights that are not frozen")
        if not all(isinstance(parameter, Tensor) for parameter in self.parameters):
            raise ConfigError("an optimizer takes tensors, such as those of module.parameters()")

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


class Optimizer(_Holder):
    """Updates parameters from their `grad`; one without a gradient is left alone. `lr` may be changed at any time.

    `clip` limits the norm of all gradients together. Then l1·sign(w) + weight_decay·w is added to each.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, how: Update, clip: float | None) -> None:
        super().__init__(parameters)
        if not (lr >= 0 and min(how[1:]) >= 0 and how.beta2 < 1 and (how.rule != "adam" or how.momentum < 1)):
            raise ConfigError("an optimizer's settings must not be negative, and its betas must be below 1")
        if len({(parameter.backend.xp, parameter.dtype) for parameter in self.parameters}) > 1:
            raise ConfigError("an optimizer's parameters must have one precision and be on one device")
        self.lr = lr
        self.steps = 0
        self._how, self._clip, self._backend = how, clip, self.parameters[0].backend
        # A rule that needs no mean or no square never touches it, so the system never has to provide those pages.
        self._state = [
            (self._zeros(p.shape, how.momentum != 0), self._zeros(p.shape, how.beta2 != 0)) for p in self.parameters
        ]
        self._rows: dict[int, RowGradient] = {}
        self._factor, self._squares = self._zeros(()), self._zeros(())
        self._backend.write(np.ones(()), self._factor)

    def step(self) -> None:
        self.steps += 1
        coefficients = self.coefficients(np.array([self.lr]), np.array([self.steps]))[0]
        self.apply(self._backend.from_numpy(coefficients.astype(self.parameters[0].dtype)))

    def _zeros(self, shape: tuple[int, ...], used: bool = True) -> Array:
        zeros = np.zeros(shape, self.parameters[0].dtype)
        return self._backend.from_numpy(zeros) if used or self._backend.xp is not np else zeros

    def coefficients(self, rates: Array, steps: Array) -> Array:
        """The update kernel's changing arguments, a row for each step. Steps count from 1."""
        coefficients = np.ones((len(rates), 3))
        coefficients[:, 0] = rates
        if self._how.rule == "adam":
            coefficients[:, 1:] /= 1 - np.array([self._how.momentum, self._how.beta2]) ** steps[:, None]
        return coefficients

    def apply(self, coefficients: Array) -> None:
        backend = self._backend
        changes.note()
        gradients = [_gradient(parameter) for parameter in self.parameters]
        if any(parameter.backend.xp is not backend.xp for parameter in self.parameters):
            raise ConfigError("the parameters have moved to another device: make a new optimizer")
        if self._clip:
            backend.fill(0, self._squares)
            for gradient in gradients:
                if gradient is not None:
                    backend.add_squares(gradient, self._squares)
            backend.clip_factor(self._squares, self._clip, self._factor)
        for parameter, gradient, state in zip(self.parameters, gradients, self._state, strict=True):
            how = _rule_for(parameter, self._how)
            if rows := getattr(parameter, "row_gradient", None):
                backend.update_rows(how, coefficients, self._factor, rows.used, rows.values, parameter.buffer, *state)
            elif gradient is not None:
                backend.update(how, coefficients, self._factor, gradient, parameter.buffer, *state)

    @contextlib.contextmanager
    def by_rows(self) -> Iterator[None]:
        """Within this, a `sparse` table's gradient collects by rows, and `apply` updates only those that were used."""
        tables = [parameter for parameter in self.parameters if isinstance(parameter, Parameter) and parameter.sparse]
        for table in tables:
            if id(table) not in self._rows:
                self._rows[id(table)] = RowGradient(self._zeros(table.shape), self._zeros(table.shape[:1]))
            table.row_gradient = self._rows[id(table)]
        try:
            yield
        finally:
            for table in tables:
                table.row_gradient = None

    def state(self) -> list[Array]:
        """The state that decides later updates."""
        used = self._how.momentum != 0, self._how.beta2 != 0
        return [buffer for pair in self._state for buffer, matters in zip(pair, used, strict=True) if matters]


class Gradient(Optimizer):
    """The classic rule: delta = lr·gradient + momentum·delta, and w -= delta. Configs give it a summed gradient."""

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
        super().__init__(parameters, lr, Update("adam", *betas, eps, l1, weight_decay), clip)


class AdamW(Optimizer):
    """Adam whose `weight_decay` shrinks the weights directly. `l2` is the penalty that Adam calls so."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        *, eps: float = 1e-8, weight_decay: float = 0.01, l1: float = 0.0, l2: float = 0.0, clip: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(parameters, lr, Update("adam", *betas, eps, l1, l2, weight_decay), clip)


class RMSProp(Optimizer):
    """SGD on the gradient divided by the root of its running mean square."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float = 1e-2, alpha: float = 0.99,
        *, eps: float = 1e-8, momentum: float = 0.0, weight_decay: float = 0.0, l1: float = 0.0,
        clip: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(parameters, lr, Update("rmsprop", momentum, alpha, eps, l1, weight_decay), clip)


class LBFGS(_Holder):
    """SciPy's L-BFGS over our gradients, remembering `history` steps. It needs the same loss at every call."""

    def __init__(
        self, parameters: Iterable[Tensor], history: int = 10, *, weight_decay: float = 0.0, l1: float = 0.0
    ) -> None:
        super().__init__(parameters)
        try:
            from scipy.optimize import minimize
        except ImportError:
            raise missing_extra("L-BFGS", "scipy", "lbfgs") from None
        self._minimize = minimize
        self._history = history
        sizes = [parameter.size for parameter in self.parameters]
        self._cuts = np.cumsum(sizes)[:-1]
        rules = [_rule_for(parameter, Update("lbfgs", l1=l1, l2=weight_decay)) for parameter in self.parameters]
        self._l1, self._l2 = np.repeat([(rule.l1, rule.l2) for rule in rules], sizes, axis=0).T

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

        def objective(vector: Array) -> tuple[float, Array]:
            self._assign(vector)
            self.zero_grad()
            value = loss()
            if isinstance(value, Tensor):
                value.backward()
            gradient = np.concatenate(
                [np.zeros(p.size) if p.grad is None else p.grad.numpy().ravel() for p in self.parameters]
            )
            return float(value) + self._penalty(vector), gradient + self._l1 * np.sign(vector) + self._l2 * vector

        def report(intermediate_result: dict[str, Array]) -> None:  # SciPy chooses what to pass by this name
            vector = intermediate_result["x"]
            self._assign(vector)
            if after and after(float(intermediate_result["fun"]) - self._penalty(vector)):
                raise StopIteration

        start = np.concatenate([parameter.numpy().ravel() for parameter in self.parameters]).astype(np.float64)
        options = {"maxiter": iterations, "maxfun": 2**31 - 1, "maxcor": self._history, "ftol": 1e-12, "gtol": 1e-9}
        result = self._minimize(objective, start, jac=True, method="L-BFGS-B", callback=report, options=options)
        self._assign(result.x)
        return float(result.fun) - self._penalty(result.x)

    def _penalty(self, vector: Array) -> float:
        return float((self._l1 * np.abs(vector) + self._l2 / 2 * vector * vector).sum())

    def _assign(self, vector: Array) -> None:
        for parameter, values in zip(self.parameters, np.split(vector, self._cuts), strict=True):
            parameter.data = values.reshape(parameter.shape)


def _gradient(parameter: Tensor) -> Array | None:
    """Users may assign `grad`, so it is checked before a kernel reads it."""
    if rows := getattr(parameter, "row_gradient", None):
        return rows.values
    return (
        None if parameter.grad is None else cast_like(parameter, parameter.grad, "a gradient", parameter.shape).buffer
    )


def _rule_for(parameter: Tensor, how: Update) -> Update:
    """With the parameter's own settings in place of the optimizer's."""
    if not getattr(parameter, "decays", True):
        how = how._replace(l1=0.0, l2=0.0, decay=0.0)
    own = {name: getattr(parameter, name, None) for name in ("l1", "l2", "lr_factor")}
    return how._replace(**{name: value for name, value in own.items() if value is not None})
