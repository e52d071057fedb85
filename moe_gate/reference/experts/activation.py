"""What lies between an expert's two projections, as one frozen value."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.reference.precision import working_dtype
from moe_gate.settings import check_choice, check_flag, check_number, check_positive, check_type, store_plain

FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, alpha: F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
    "relu": lambda x, _: F.relu(x),
    "relu2": lambda x, _: F.relu(x).square(),
}
"""In the order of `Function` in kernels/experts/activation.cuh."""


@dataclass(frozen=True)
class Activation:
    """`function(gate) * (up + shift)` if it is gated, and else `function(x)`.

    gpt-oss's is `Activation("silu", alpha=1.702, limit=7.0, shift=1.0, interleaved=True)`, and Kimi K3's SiTU-GLU
    is `Activation("silu", softcap=4.0, up_softcap=25.0)`.

    Args:
        function: "silu", "gelu", "gelu_tanh", "relu" or "relu2", which is ReLU squared.
        gated: The first projection gives a gate and an up value for each activation.
        interleaved: Those alternate, the gate first. Otherwise all of the gate's come before the others.
        alpha: "silu" is `x * sigmoid(alpha * x)`.
        limit: The function's input is clamped to at most this, and `up` to this on both sides.
        limit_after: Clamp the function's result in place of its input.
        shift: Added to `up`, after the clamp or the softcap.
        softcap: "silu" is `softcap * tanh(x / softcap) * sigmoid(alpha * x)`.
        up_softcap: `up` is replaced by `up_softcap * tanh(up / up_softcap)`.
    """

    function: str = "silu"
    gated: bool = True
    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    limit_after: bool = False
    shift: float = 0.0
    softcap: float | None = None
    up_softcap: float | None = None
    code: str = field(default="", init=False, repr=False, compare=False)
    """The kernels' struct as text, since an operator cannot take a dataclass. It is empty for a subclass that has a
    `__call__` of its own, which then runs between the GEMMs."""

    def __post_init__(self) -> None:
        self._check()
        flags = list(FUNCTIONS).index(self.function), self.gated, self.interleaved, self.limit_after
        numbers = self.alpha, math.inf if self.limit is None else self.limit, self.shift
        caps = self.softcap or 0, self.up_softcap or 0
        code = " ".join([f"{int(n)}" for n in flags] + [f"{float(n)}" for n in (*numbers, *caps)])
        object.__setattr__(self, "code", code if type(self).__call__ is Activation.__call__ else "")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle's `code` is that of the release that saved it, so it is worked out again.

        A field that the pickle lacks keeps the class's default.
        """
        vars(self).update(state)
        Activation.__post_init__(self)

    def __call__(self, inputs: Tensor) -> Tensor:
        """The reference, along the last dimension: computed in float32, and rounded once."""
        check_type("inputs", inputs, Tensor, "a tensor")
        if not inputs.is_floating_point() or (self.gated and (inputs.ndim == 0 or inputs.shape[-1] % 2)):
            wanted = "floats, with an even last dimension" if self.gated else "floats"
            raise ValueError(f"inputs is {inputs.dtype} {list(inputs.shape)}, but must be {wanted}")
        gate = up = inputs.to(working_dtype(inputs))
        if self.gated:
            gate, up = gate.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else gate.chunk(2, -1)
        if self.limit is not None and not self.limit_after:
            gate = gate.clamp(max=self.limit)
        if self.softcap is None:
            result = FUNCTIONS[self.function](gate, self.alpha)
        else:
            result = _softcapped(gate, self.softcap) * torch.sigmoid(self.alpha * gate)
        if self.limit_after:
            result = result.clamp(max=self.limit)
        if self.gated:
            up = up if self.limit is None else up.clamp(-self.limit, self.limit)
            up = up if self.up_softcap is None else _softcapped(up, self.up_softcap)
            result = result * (up + self.shift if self.shift else up)
        return result.to(inputs.dtype)

    def _check(self) -> None:
        check_choice("function", self.function, tuple(FUNCTIONS))
        bounds = {name: getattr(self, name) for name in ("limit", "softcap", "up_softcap")}
        store_plain(
            self,
            **{name: check_flag(name, getattr(self, name)) for name in ("gated", "interleaved", "limit_after")},
            alpha=check_number("alpha", self.alpha),
            **{name: None if bound is None else check_positive(name, bound) for name, bound in bounds.items()},
            shift=check_number("shift", self.shift),
        )
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha={self.alpha!r} is only for 'silu', and the function is {self.function!r}")
        if self.softcap is not None and self.function != "silu":
            raise ValueError(f"softcap={self.softcap!r} is only for 'silu', and the function is {self.function!r}")
        if self.limit is not None and (self.softcap or self.up_softcap):
            raise ValueError("limit cannot be combined with softcap or up_softcap")
        if self.limit_after and self.limit is None:
            raise ValueError("limit_after=True needs a limit")
        if (self.interleaved or self.shift or self.up_softcap) and not self.gated:
            raise ValueError("interleaved, shift and up_softcap have a meaning only with gated=True")


def _softcapped(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu_tanh"),
    "situglu": Activation("silu", softcap=4.0, up_softcap=25.0),
    "gelu": Activation("gelu", gated=False),
    "relu2": Activation("relu2", gated=False),
}


def as_activation(activation: str | Activation) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str) or activation not in NAMED:
        raise ValueError(f"activation={activation!r} must be one of {tuple(NAMED)}, or an Activation")
    return NAMED[activation]
