"""Recurrent layers, and their cells."""

from collections.abc import Sequence
from typing import Any

from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import where
from minidl.functional.dense import linear
from minidl.functional.inputs import (
    require_floating,
    require_indices,
    require_number,
    require_same_device,
    require_sizes,
)
from minidl.functional.recurrent import CELLS, Weights, check_lengths, recurrent, step, within
from minidl.functional.regularizers import dropout
from minidl.modules import init
from minidl.modules.module import Module
from minidl.modules.packing import PackedSequence, Unpacked, repack, unpack
from minidl.tensors import Parameter, Tensor, creation
from minidl.tensors.joining import concatenate, stack


class _Recurrent(Module):
    """What layers and cells share: weights by PyTorch's names, and the checks on inputs and states."""

    _cell: str

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        require_sizes(type(self).__name__, 1, input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def reset_parameters(self) -> None:
        """Draw every parameter uniformly within ±1/√hidden_size."""
        for parameter in self.parameters():
            init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def _add_weights(self, suffix: str, inputs: int, outputs: int, device: str | None, dtype: DTypeLike | None) -> None:
        rows = CELLS[self._cell].gates * self.hidden_size
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, outputs)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if outputs != self.hidden_size:
            shapes["weight_hr"] = (outputs, self.hidden_size)
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, Parameter(creation.zeros(shape, dtype, device)))

    def _weights(self, suffix: str) -> Weights:
        return Weights._make(getattr(self, name + suffix, None) for name in Weights._fields)

    def _check_input(self, x: Tensor, *axes: str) -> None:
        name = type(self).__name__
        require_floating(name, x)
        require_same_device(name, x, next(self.parameters()))
        if x.ndim - len(axes) not in (0, 1) or x.shape[-1] != self.input_size:
            raise ValueError(f"{name} needs inputs of shape ({', '.join(axes)}, {self.input_size}) but got {x.shape}.")

    def _states(self, hx: Any, x: Tensor, outer: Shape, outputs: int) -> list[Tensor]:
        """The given states, checked, or else zeros."""
        name, shapes = type(self).__name__, [(*outer, outputs), (*outer, self.hidden_size)][: CELLS[self._cell].states]
        if hx is None:
            return [creation.zeros(shape, x.dtype, x.device) for shape in shapes]
        states = list(hx) if isinstance(hx, tuple | list) else [hx]
        for state in states:
            require_floating(name, state)
        if (found := [state.shape for state in states]) != shapes:
            kind = "a pair (h, c) of shapes" if len(shapes) == 2 else "a state of shape"
            raise ValueError(f"{name} needs {kind} {', '.join(map(str, shapes))} but got {', '.join(map(str, found))}.")
        return states


def _packaged(states: Sequence[Tensor]) -> Any:
    return states[0] if len(states) == 1 else tuple(states)


def _checked_nonlinearity(name: str) -> str:
    if name not in ("tanh", "relu"):
        raise ValueError(f'An RNN needs nonlinearity="tanh" or "relu" but got {name!r}.')
    return name


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, hidden_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The state after one input, (batch, input_size). `hx` is the state before it, by default zeros."""
        self._check_input(input, "batch")
        states = self._states(hx, input, input.shape[:-1], self.hidden_size)
        return _packaged(step(self._cell, input, states, self._weights("")))


class RNNCell(_Cell):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._cell = self.nonlinearity = _checked_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class LSTMCell(_Cell):
    """One step of an `LSTM`. Its state is a pair (h, c)."""

    _cell = "lstm"


class GRUCell(_Cell):
    """One step of a `GRU`."""

    _cell = "gru"


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        name = type(self).__name__
        require_sizes(name, 1, num_layers=num_layers)
        if proj_size and not (self._cell == "lstm" and 0 < proj_size < hidden_size):
            raise ValueError(f"{name} got proj_size={proj_size}. Only an LSTM takes one, and below its hidden_size.")
        self.num_layers, self.batch_first, self.bidirectional = num_layers, batch_first, bidirectional
        self.dropout, self.proj_size = require_number(name, "dropout", dropout, 0, 1), proj_size
        outputs = proj_size or hidden_size
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            for suffix in suffixes:
                self._add_weights(suffix, outputs * len(suffixes) if layer else input_size, outputs, device, dtype)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Does nothing. PyTorch's programs call it."""

    def forward(self, input: Any, hx: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        """The last layer's hidden state at every step, and every layer's last state.

        Args:
            input: (time, batch, input_size); with `batch_first`, (batch, time, input_size); (time, input_size) for
                one sequence; or a `PackedSequence`. The first result has the same form.
            hx: The first state, (layers * directions, batch, hidden_size), by default zeros.
            lengths: For each sequence, how many of its steps count. Its results after those are zeros.
        """
        if isinstance(input, PackedSequence | Unpacked):
            if lengths is not None:
                raise ValueError(f"{type(self).__name__} got both a PackedSequence and lengths. Leave out lengths.")
            padded, lengths = unpack(input)
            output, last = _Layers.forward(self, padded.swapaxes(0, 1) if self.batch_first else padded, hx, lengths)
            return repack(output.swapaxes(0, 1) if self.batch_first else output, input), last
        self._check_input(input, *(("batch", "time") if self.batch_first else ("time", "batch")))
        swapped = self.batch_first and input.ndim == 3
        x = input.swapaxes(0, 1) if swapped else input
        outer = (self.num_layers * len(self._suffixes(0)), *x.shape[1:-1])
        states = self._states(hx, x, outer, self.proj_size or self.hidden_size)
        if input.ndim == 2:
            output, last = self._run(x.unsqueeze(1), [state.unsqueeze(1) for state in states], lengths)
            return output.squeeze(1), _packaged([state.squeeze(1) for state in last])
        output, last = self._run(x, states, lengths)
        return output.swapaxes(0, 1) if swapped else output, _packaged(last)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _run(self, x: Tensor, states: list[Tensor], lengths: Any) -> tuple[Tensor, list[Tensor]]:
        if lengths is not None:
            lengths = self._checked_lengths(lengths, x)
            x = where(within(lengths, len(x)), x, 0)  # A NaN in the padding would reach the weights' gradients.
        lasts: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer else x
            outputs = []
            for reverse, suffix in zip((False, True), self._suffixes(layer)):
                arguments = x, [state[len(lasts)] for state in states], self._weights(suffix), lengths, reverse
                if self.proj_size:
                    output, *last = _projected(getattr(self, "weight_hr" + suffix), *arguments)
                else:
                    output, *last = recurrent(self._cell, *arguments)
                outputs.append(output)
                lasts.append(last)
            x = concatenate(outputs, 2) if self.bidirectional else outputs[0]
        return x, [stack(kind) for kind in zip(*lasts)]

    def _checked_lengths(self, lengths: Any, x: Tensor) -> Tensor:
        name = type(self).__name__
        lengths = lengths.to(x.device) if isinstance(lengths, Tensor) else creation.tensor(lengths, device=x.device)
        require_indices(name, lengths)
        if lengths.shape != x.shape[1:2]:
            raise ValueError(f"{name} needs {x.shape[1]} lengths, one for each sequence, but got {lengths.shape}.")
        check_lengths(name, lengths, len(x))
        return lengths


def _projected(
    projection: Tensor, x: Tensor, states: list[Tensor], weights: Weights, lengths: Tensor | None, reverse: bool
) -> list[Tensor]:
    """A projected LSTM, as a plain one on the hidden state before its projection. The first state joins the input."""
    h, c = states
    start: Any = 0 if not reverse else len(x) - 1 if lengths is None else lengths.unsqueeze(1) - 1
    x = concatenate([x, where(creation.arange(len(x), device=x.device).reshape(-1, 1, 1) == start, h, 0)], 2)
    weights = weights._replace(
        weight_ih=concatenate([weights.weight_ih, weights.weight_hh], 1), weight_hh=weights.weight_hh @ projection
    )
    output, last, c = recurrent("lstm", x, [creation.zeros_like(c), c], weights, lengths, reverse)
    last = linear(last, projection)
    last = last if lengths is None else where(lengths.unsqueeze(1) > 0, last, h.astype(last.dtype))
    return [linear(output, projection), last, c]


class RNN(_Layers):
    """h ← tanh(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh) at each step, or with ReLU."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._cell = self.nonlinearity = _checked_nonlinearity(nonlinearity)
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )


class LSTM(_Layers):
    """Long short-term memory. Its state is a pair (h, c); with `proj_size`, h is projected to that width."""

    _cell = "lstm"


class GRU(_Layers):
    """Gated recurrent units. The reset gate acts after the hidden state's product, as in PyTorch."""

    _cell = "gru"
