"""A linear layer for an MoE layer that must give a token the same bits in any batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gate.ops.autocast import autocast
from moe_gate.ops.experts import grouped_linear
from moe_gate.ops.experts.plan import FUSED, choose
from moe_gate.projection import Projection


class InvariantLinear(nn.Linear):
    """On Hopper it is one expert of the grouped GEMM. cuBLAS would choose its order of summation by the batch."""

    def __init__(self, *args: Any, backend: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        x, weight, missing = autocast(x), autocast(self.weight), -self.out_features % 8
        stacked = (F.pad(weight, (0, 0, 0, missing)) if missing else weight).unsqueeze(0)
        rows = x.reshape(-1, self.in_features)
        if x.dtype != weight.dtype or choose(self.backend, rows, rows.shape[0], Projection(stacked)) is not FUSED:
            return F.linear(x, weight, self.bias)
        offsets = torch.full((1,), rows.shape[0], dtype=torch.int32, device=x.device)
        y = grouped_linear(rows, offsets, stacked, backend=self.backend)[:, : self.out_features]
        y = y.reshape(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + autocast(self.bias)
