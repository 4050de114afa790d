"""Recurrent layers and their cells, with PyTorch's formulas and weight names."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from tinyflux.core import dtypes
from tinyflux.core.copying import cast
from tinyflux.core.tensor import Shape, Tensor, TensorLike
from tinyflux.init import Initializer, glorot_uniform
from tinyflux.nn.layer import InputError, Layer, describe
from tinyflux.ops import random
from tinyflux.ops.activations import relu
from tinyflux.ops.conversion import asarray
from tinyflux.ops.creation import arange, zeros
from tinyflux.ops.joining import concatenate, stack
from tinyflux.ops.logic import where
from tinyflux.ops.recurrent import RECUR, Kind, Recur
from tinyflux.ops.transcendental import tanh
from tinyflux.tree.mapping import fmap

State: TypeAlias = tuple[Tensor | None, Tensor | None]
"""`(h, c)`. None stands for zeros, and for the `c` of any cell but an LSTM."""

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Recurrent(Layer):
    """Holds sets of four weights, whose names differ by a suffix."""

    _kind: ClassVar[Kind]
    in_features: int
    out_features: int
    bias: bool

    def _add_weights(self, suffix: str, inputs: int, init: Initializer) -> None:
        if self.in_features < 0 or self.out_features < 1:
            raise ValueError(f"{self._title()}: sizes must be positive.")
        width = self._kind.gates * self.out_features
        weights = [init((width, inputs)), init((width, self.out_features))]
        biases = [zeros(width, weights[0].dtype) if self.bias else None for _ in range(2)]
        for name, value in zip(_WEIGHTS, weights + biases, strict=True):
            setattr(self, name + suffix, value)

    def _recur(
        self, suffix: str, x: Tensor, state: State, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        weights = [getattr(self, name + suffix) for name in _WEIGHTS]
        self._check_weights(suffix, weights, x.shape[2])
        args = x, *state, *[w if w is None else cast(w, x.dtype) for w in weights], lengths
        reverse, activation = suffix.endswith("_reverse"), getattr(self, "activation", tanh)
        if activation is tanh or activation is relu:
            return RECUR[Kind.RELU if activation is relu else self._kind, reverse](*args)
        return Recur(self._kind, reverse, activation or (lambda a: a)).plain(*args)

    def _check_weights(self, suffix: str, weights: list[Any], inputs: int) -> None:
        """Attributes can be replaced, and the kernels trust their shapes."""
        width = self._kind.gates * self.out_features
        shapes = (width, inputs), (width, self.out_features), (width,), (width,)
        for name, weight, shape in zip(_WEIGHTS, weights, shapes, strict=True):
            if weight is not None and weight.shape != shape:
                raise self._error(f"{name}{suffix} to have shape {shape}", weight)

    def _state(self, state: Any, shape: Shape, like: Tensor) -> State:
        if state is None:
            return None, None
        paired = self._kind is Kind.LSTM
        if paired and not (isinstance(state, tuple | list) and len(state) == 2):
            raise InputError(self, f"expects a state (h, c), but got a {type(state).__name__}.")
        parts = [self._input(part, like) for part in (state if paired else [state])]
        for part in parts:
            if part.shape != shape:
                raise self._error(f"a state of shape {shape}", part)
        return parts[0], parts[1] if paired else None


def _map_state(function: Callable[[Tensor], Tensor], state: State) -> State:
    h, c = state
    return h if h is None else function(h), c if c is None else function(c)


def _public(state: State) -> Any:
    return state[0] if state[1] is None else state


def _checked_lengths(layer: Layer, lengths: TensorLike, x: Tensor) -> Tensor:
    """One int64 for each sequence of `x`, which is (N, T, features)."""
    lengths = asarray(lengths, device=x.device)
    if (
        (lengths.size and lengths.dtype.kind not in "iu")
        or lengths.ndim > 1
        or lengths.size != len(x)
    ):
        raise layer._error(f"{len(x)} integer lengths, one for each sequence", lengths)
    return cast(lengths, dtypes.int64).reshape(len(x))


def _without_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """Padding may hold anything, and NaN would reach the weights' gradients through a zero."""
    return where((arange(x.shape[1], device=x.device) < lengths[:, None])[..., None], x, 0)


class _Stack(_Recurrent):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        init: Initializer = glorot_uniform,
    ) -> None:
        self.in_features, self.out_features, self.num_layers = in_features, out_features, num_layers
        self.bidirectional, self.bias, self.dropout = bidirectional, bias, dropout
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(f"{self._title()}: needs a layer or more, and dropout from 0 to 1.")
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            for suffix in suffixes:
                self._add_weights(
                    suffix, len(suffixes) * out_features if layer else in_features, init
                )

    def _suffixes(self, layer: int) -> tuple[str, ...]:
        return (f"_l{layer}", f"_l{layer}_reverse") if self.bidirectional else (f"_l{layer}",)

    def __call__(
        self,
        x: TensorLike,
        state: Any = None,
        lengths: TensorLike | None = None,
        return_state: bool = False,
    ) -> Any:
        """Every step's output, (N, T, directions * out), for `x` (N, T, in); or `(y, state)`.

        The state is `h`, or `(h, c)` for an LSTM, each (layers * directions, N, out) and zero by
        default. One sequence, (T, in), drops N from all of these. From its entry in `lengths` on, a
        sequence gives zeros and keeps its state.
        """
        x = self._input(x, vars(self)["weight_ih_l0"])
        if x.ndim not in (2, 3) or x.shape[-1] != self.in_features:
            raise self._error(f"(N, T, {self.in_features}) or (T, {self.in_features})", x)
        single, passes = x.ndim == 2, self.num_layers * (2 if self.bidirectional else 1)
        initial = self._state(state, (passes, *x.shape[:-2], self.out_features), x)
        if single:
            x, initial = x[None], _map_state(lambda part: part[:, None], initial)
        if lengths is not None:
            lengths = _checked_lengths(self, lengths, x)
            x = _without_padding(x, lengths)

        finals: list[list[Any]] = []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                keep = 1 - self.dropout
                x = where(random.bernoulli(keep, x.shape, device=x.device), x / (keep or 1), 0)
            outputs = []
            for suffix in self._suffixes(layer):
                own = _map_state(operator.itemgetter(len(finals)), initial)
                y, *final = self._recur(suffix, x, own, lengths)
                outputs.append(y)
                finals.append(final)
            x = concatenate(outputs, -1) if self.bidirectional else outputs[0]

        y = x[0] if single else x
        if not return_state:
            return y
        h, c = zip(*finals, strict=True)
        last = stack(h), None if c[0] is None else stack(c)
        return y, _public(_map_state(lambda part: part[:, 0], last) if single else last)


class RNN(_Stack):
    """`h = activation(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)` at each step.

    Each layer's weights end in `_l0`, `_l1` and so on, followed by `_reverse` for the backward
    direction. `dropout` acts between layers. Activations other than `tanh` and `relu` are slower.

    >>> from tinyflux import ones
    >>> RNN(3, 5, bidirectional=True)(ones((2, 7, 3))).shape
    (2, 7, 10)
    """

    _kind = Kind.TANH

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        *,
        activation: Callable[[Tensor], Tensor] | None = tanh,
        bias: bool = True,
        dropout: float = 0.0,
        init: Initializer = glorot_uniform,
    ) -> None:
        sizes = in_features, out_features, num_layers, bidirectional
        super().__init__(*sizes, bias=bias, dropout=dropout, init=init)
        self.activation = activation

    def _arguments(self) -> list[str]:
        return _with_named_activation(self, super()._arguments())


def _with_named_activation(layer: Any, shown: list[str]) -> list[str]:
    """Other layers take their activation by position, and print it so."""
    activation = getattr(layer, "activation", tanh)
    shown = [text for text in shown if text != describe(activation)]
    if activation is tanh or activation is None:
        return shown
    return [*shown, f"activation={describe(activation)}"]


class LSTM(_Stack):
    """Long short-term memory. Weights and options are as for `RNN`, with four gates' rows.

    With `i, f, g, o` the parts of `x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh`, each
    step is `c = sigmoid(f) * c + sigmoid(i) * tanh(g)` and `h = sigmoid(o) * tanh(c)`.

    >>> from tinyflux import ones
    >>> y, (h, c) = LSTM(3, 5, num_layers=2)(ones((4, 7, 3)), return_state=True)
    >>> y.shape, h.shape
    ((4, 7, 5), (2, 4, 5))
    """

    _kind = Kind.LSTM


class GRU(_Stack):
    """Gated recurrent units. Weights and options are as for `RNN`, with three gates' rows.

    With `a = x @ weight_ih.T + bias_ih` and `b = h @ weight_hh.T + bias_hh` in three parts each,
    `r = sigmoid(a[0] + b[0])`, `z = sigmoid(a[1] + b[1])`, `n = tanh(a[2] + r * b[2])`, and the new
    `h` is `(1 - z) * n + z * h`.
    """

    _kind = Kind.GRU


class GRUv3(_Stack):
    """`GRU` with the reset before the product: `n = tanh(a[2] + b[2])`, `b[2]` being of `r * h`."""

    _kind = Kind.GRU_V3


class _Cell(_Recurrent):
    weight_ih: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        init: Initializer = glorot_uniform,
    ) -> None:
        self.in_features, self.out_features, self.bias = in_features, out_features, bias
        self._add_weights("", in_features, init)

    def __call__(self, x: TensorLike, state: Any = None) -> tuple[Tensor, Any]:
        """`(output, state)` after one step on `x`, (N, in) or (in,).

        The output is the new `h`. The state is `h`, or `(h, c)` for an LSTM, and zero by default.
        """
        x = self._input(x, self.weight_ih)
        if x.ndim not in (1, 2) or x.shape[-1] != self.in_features:
            fix = "Wrap the cell in Recurrence to run it over time." if x.ndim == 3 else ""
            raise self._error(f"(N, {self.in_features}) or ({self.in_features},)", x, fix)
        before = self._state(state, (*x.shape[:-1], self.out_features), x)
        if x.ndim == 1:
            y, h, c = self._recur("", x[None, None], _map_state(lambda part: part[None], before))
            return y[0, 0], _public(_map_state(lambda part: part[0], (h, c)))
        y, h, c = self._recur("", x[:, None], before)
        return y[:, 0], _public((h, c))


class RNNCell(_Cell):
    """One step of `RNN`. Its weights are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`."""

    _kind = Kind.TANH

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Callable[[Tensor], Tensor] | None = tanh,
        *,
        bias: bool = True,
        init: Initializer = glorot_uniform,
    ) -> None:
        self.activation = activation
        super().__init__(in_features, out_features, bias=bias, init=init)


class LSTMCell(_Cell):
    """One step of `LSTM`. Its weights are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`.

    >>> from tinyflux import ones
    >>> y, (h, c) = LSTMCell(3, 5)(ones((4, 3)))
    >>> y.shape
    (4, 5)
    """

    _kind = Kind.LSTM


class GRUCell(_Cell):
    """One step of `GRU`. Its weights are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`."""

    _kind = Kind.GRU


class GRUv3Cell(_Cell):
    """One step of `GRUv3`. Its weights are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`."""

    _kind = Kind.GRU_V3


class Recurrence(Layer):
    """Runs a cell over time, and is called as `RNN` is.

    A cell is any `cell(x, state) -> (output, state)` that starts from a state of None. The state
    may be any tree of tensors with the batch first. Outside, each has a leading axis of size 1.

    >>> from tinyflux import ones
    >>> def running_total(x, total):
    ...     total = x if total is None else total + x
    ...     return total, total
    >>> Recurrence(running_total)(ones((3, 1))).tolist()
    [[1.0], [2.0], [3.0]]
    """

    def __init__(self, cell: Callable[[Tensor, Any], tuple[Tensor, Any]]) -> None:
        self.cell = cell

    def __call__(
        self,
        x: TensorLike,
        state: Any = None,
        lengths: TensorLike | None = None,
        return_state: bool = False,
    ) -> Any:
        cell = self.cell
        x = self._input(x, cell.weight_ih) if isinstance(cell, _Cell) else asarray(x)
        if x.ndim < 2:
            raise self._error("(N, T, features) or (T, features)", x)
        single = x.ndim == 2
        if single:
            x = x[None]
        state = fmap(lambda part: self._unwrapped(part, single), state)
        if lengths is not None:
            lengths = _checked_lengths(self, lengths, x)
        # A subclass that has its own step is run step by step.
        fused = isinstance(cell, _Cell) and type(cell).__call__ is _Cell.__call__
        y, state = (self._at_once if fused else self._step_by_step)(cell, x, state, lengths)
        y = y[0] if single else y
        if not return_state:
            return y
        return y, state if single else fmap(lambda part: part[None], state)

    def _unwrapped(self, part: Tensor, single: bool) -> Tensor:
        if part.shape[:1] != (1,):
            raise self._error("a state with a leading axis of size 1", part, "Pass state[None].")
        return part if single else part[0]

    def _at_once(self, cell: Any, x: Tensor, state: Any, lengths: Any) -> tuple[Tensor, Any]:
        if x.ndim != 3 or x.shape[2] != cell.in_features:
            raise self._error(f"{cell.in_features} features at each step", x)
        before = cell._state(state, (len(x), cell.out_features), x)
        x = x if lengths is None else _without_padding(x, lengths)
        y, h, c = cell._recur("", x, before, lengths)
        return y, _public((h, c))

    def _step_by_step(self, cell: Any, x: Tensor, state: Any, lengths: Any) -> tuple[Tensor, Any]:
        if not x.shape[1]:
            raise self._error("at least one step, to learn the shape of the cell's output", x)
        outputs = []
        for t in range(x.shape[1]):
            if lengths is None:
                y, state = cell(x[:, t], state)
            else:
                choose = functools.partial(_by_sequence, lengths > t)
                y, after = cell(choose(x[:, t]), state)
                y, state = (
                    choose(y),
                    fmap(choose, after) if state is None else fmap(choose, after, state),
                )
            outputs.append(y)
        return stack(outputs, 1), state


def _by_sequence(running: Tensor, new: Tensor, old: Tensor | int = 0) -> Tensor:
    return where(running.reshape(-1, *[1] * (new.ndim - 1)), new, old)
