"""The experts that `MoE` makes by default. Their parameters have the names and layouts of transformers'."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gate.nn.checks import check_integer
from moe_gate.ops import swiglu_experts
from moe_gate.ops.checks import BACKENDS, check_choice


class SwiGLUExperts(nn.Module):
    """`swiglu_experts` as a module, with `gate_up_proj` and `down_proj` for parameters."""

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        intermediate_size: int,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_integer("hidden_size", hidden_size, 1)
        check_integer("num_experts", num_experts, 1)
        check_integer("intermediate_size", intermediate_size, 1)
        check_choice("backend", backend, BACKENDS)
        self.hidden_size = hidden_size
        self.num_experts = num_experts
        self.intermediate_size = intermediate_size
        self.backend = backend
        shapes = (num_experts, 2 * intermediate_size, hidden_size), (num_experts, hidden_size, intermediate_size)
        self.gate_up_proj, self.down_proj = (
            nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) for shape in shapes
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each expert's weights as `nn.Linear` does."""
        for weight in self.gate_up_proj, self.down_proj:
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return swiglu_experts(rows, offsets, self.gate_up_proj, self.down_proj, backend=self.backend)

    def extra_repr(self) -> str:
        sizes = ("hidden_size", "num_experts", "intermediate_size")
        return ", ".join(f"{name}={getattr(self, name)}" for name in sizes)


class SharedExperts(nn.Module):
    """One SwiGLU block that every token goes through. Several shared experts are one of their summed size."""

    def __init__(
        self, hidden_size: int, intermediate_size: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, False, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, False, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
