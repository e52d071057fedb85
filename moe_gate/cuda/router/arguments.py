"""The structs that the router's kernels take. The C++ twins say what each field holds."""

from typing import Annotated, NamedTuple

import torch

from moe_gate.cuda.structs import Float, Int, Int64, Pointer, pack
from moe_gate.rule import Rule


class Weighting(NamedTuple):
    scale: Float
    softcap: Float
    renormalize: Int
    int64_ids: Int


class Statistics(NamedTuple):
    counts: Pointer = 0
    shares: Pointer = 0
    balance: Pointer = 0
    z: Pointer = 0
    records: Pointer = 0


class Arguments(NamedTuple):
    x: Pointer
    x_stride: Int64
    weight: Pointer
    weight_stride: Int64
    tokens: Int
    hidden: Int
    bias: Pointer
    selection_bias: Pointer
    mask: Pointer
    replay: Pointer
    """Or the histogram, in the builds that fill one."""
    weights: Pointer
    ids: Pointer
    logits: Pointer
    picked: Pointer
    stats: Annotated[bytes, Statistics]
    workspace: Pointer
    x_dtype: Int
    bias_dtype: Int
    selection_bias_dtype: Int
    rounding: Int
    weights_dtype: Int
    logits_dtype: Int
    weighting: Annotated[bytes, Weighting]


class BackwardArguments(NamedTuple):
    saved: Pointer
    ids: Pointer
    mask: Pointer
    counts: Pointer
    d_weights: Pointer
    d_logits: Pointer
    d_shares: Pointer
    d_balance: Pointer
    d_z: Pointer
    gradient: Pointer
    tokens: Int
    dense: Int
    dtype: Int
    weighting: Annotated[bytes, Weighting]


def weighting(rule: Rule, index_dtype: torch.dtype) -> bytes:
    return pack(Weighting(rule.scale, rule.softcap or 0.0, bool(rule.renormalize), index_dtype == torch.int64))
