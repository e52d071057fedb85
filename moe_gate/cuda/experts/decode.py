"""Launches the decode kernels, which run the whole layer for a few tokens without gradients."""

from typing import NamedTuple

import torch

from moe_gate.cuda.experts import gemm
from moe_gate.cuda.experts.launches import Launches, routing_fields
from moe_gate.cuda.experts.layout import is_transposed
from moe_gate.cuda.experts.operands import Operands, Saved, Settings, projections
from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.kernel import with_defaults
from moe_gate.cuda.structs import DTYPE_CODES

_MOST_SLOTS, _MOST_TOP_K, _MOST_HIDDEN = 48, 16, 16384
_STAGE_BYTES, _SHARED_BYTES, _SM_BYTES = 4096, 224 * 1024, 228 * 1024
_MOST_DENSE_BYTES, _MOST_QUANTIZED_BYTES = 160e6, 330e6
"""Of the weights that a call reads. In longer calls the grouped GEMMs win, since TMA streams faster."""


class Stages(NamedTuple):
    """The fields of `DecodeArguments` that decide only the speed. kernels/experts/decode.cuh describes them."""

    up_stages: int
    down_stages: int
    down_tiles: int
    up_bytes: int


def choose_stages(operands: Operands, settings: Settings, sms: int) -> Stages | None:
    """None if the grouped GEMMs are to serve the call."""
    (up, down), indices = projections(operands, settings), operands.indices
    if indices is None or is_transposed(up.weight) or is_transposed(down.weight):
        return None
    (experts, hidden, intermediate, format, _), slots, top_k = down.layout, indices.numel(), indices.shape[-1]
    if gemm.library(operands.x.dtype, up.layout) != gemm.library(operands.x.dtype, down.layout):
        return None
    # Slots that share an expert each read its weights, so there must be few such.
    routed = experts if operands.expert_map is None else len(operands.expert_map)
    if slots > top_k and slots > min(_MOST_SLOTS, routed / 4):
        return None
    read_bytes = slots * (up.weight.nbytes + down.weight.nbytes) / routed
    if read_bytes > (_MOST_QUANTIZED_BYTES if format else _MOST_DENSE_BYTES):
        return None

    # The up kernel starts while the router runs, and would crowd onto the SMs that the router leaves free. So its CTAs
    # take so much shared memory that no SM holds more than its share.
    share = ceil_div(slots * ceil_div(up.layout.outputs, 64), sms)
    up_bytes = _SM_BYTES // (share + 1)
    # With few warps, each needs more bytes in flight.
    up_stages = 3 if share > 2 else 4 if share == 2 or format in ("mxfp4", "int4") else 6
    # The down kernel has no more CTAs than the card holds at once. An SM has registers for 16 of its warps.
    resident = sms * (2 if top_k <= 8 else 1)
    tiles = min(ceil_div(slots // top_k * hidden, 16 * resident), 32)
    # An upper bound of `Room`, in decode_stream.cuh. Beside its stages, a warp of the down kernel needs 2 bytes for
    # each activation. For each tile it needs at most 1 byte an input for scales, and 80 bytes for results.
    room = _SHARED_BYTES // round_up(top_k, 4) - 3 * round_up(intermediate, 256) - 256
    tiles = max(min(tiles, (room - 2 * _STAGE_BYTES) // (intermediate + 80)), 1)
    row_bytes = down.weight.nbytes // (experts * hidden)
    down_stages = min(3 if row_bytes >= 1024 else 2, room // _STAGE_BYTES)
    fits = top_k <= _MOST_TOP_K and hidden <= _MOST_HIDDEN and down_stages >= 2
    return Stages(up_stages, down_stages, tiles, up_bytes) if fits else None


class DecodeLaunches(Launches):
    def __init__(self, operands: Operands, settings: Settings, sms: int, stages: Stages) -> None:
        x, indices, weights = operands.x, operands.indices, operands.routing_weights
        assert indices is not None and weights is not None
        up, down = projections(operands, settings)
        experts, hidden, intermediate = down.layout[:3]
        super().__init__(x, sms, scratch_bytes=2 * indices.numel() * intermediate)
        formats = {}
        for name, each in ("up", up), ("down", down):
            formats[f"{name}_halves"] = each.halves
            formats[f"{name}_exponent_scales"] = each.layout.scales_dtype != torch.float32
            formats[f"{name}_float32_bias"] = each.bias is not None and each.bias.dtype == torch.float32
        self._run = with_defaults(
            gemm.bind("decode", x.dtype, up.layout, self.device),
            tokens=x.numel() // hidden,
            top_k=indices.shape[-1],
            experts=experts,
            hidden=hidden,
            intermediate=intermediate,
            routing_dtype=DTYPE_CODES[weights.dtype],
            activation=gemm.packed_activation(settings.activation),
            weigh_inputs=settings.weigh_inputs,
            **routing_fields(operands),
            **formats,
            **stages._asdict(),
        )

    def launch(self, addresses: list[int], scratch: int, y: int, saved: Saved | None) -> None:
        # The kernels' arguments begin with the operands, all but the offsets.
        self._run(*addresses[:-1], scratch, y)
