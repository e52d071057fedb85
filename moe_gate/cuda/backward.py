"""Allocates and launches the backward kernel."""

import functools
import struct

import torch
from torch import Tensor

from moe_gate import jit
from moe_gate.cuda import binding, source
from moe_gate.cuda.schedule import SMALL_CTAS_PER_SM
from moe_gate.cuda.support import device_arch
from moe_gate.rule import Rule

# `BackwardArguments` in kernels/router/backward.cuh.
_ARGUMENTS = struct.Struct(f"10P{binding.QUEUE}3i{binding.WEIGHTING}0P")


def backward(rule: Rule, dense: bool, dtype: torch.dtype, saved: Tensor, ids: Tensor, *rest: Tensor | None) -> Tensor:
    """The raw logits' gradient. `rest` is the mask, the counts and the five incoming gradients."""
    gradient = saved.new_empty(*ids.shape[:-1], rule.experts, dtype=dtype)
    if not gradient.numel():
        return gradient
    device = saved.device
    if binding.current_device() != device.index:
        with torch.cuda.device(device):
            return backward(rule, dense, dtype, saved, ids, *rest)
    run, schedule = _kernel(rule, device)
    tensors = [binding.packed(tensor) for tensor in (saved, ids, *rest, gradient)]
    arguments = _ARGUMENTS.pack(
        *map(binding.address, tensors),
        binding.current_stream(device.index),
        device.index,
        ids.numel() // rule.top_k,
        dense,
        binding.DTYPE_CODES[dtype],
        *binding.weighting(rule, ids.dtype),
    )
    binding.check(run(arguments, schedule))
    return gradient


@functools.lru_cache(maxsize=1024)
def _kernel(rule: Rule, device: torch.device) -> tuple[binding.Run, bytes]:
    (library,) = jit.load([source.backward(rule, device_arch(device))])
    return binding.entry(library), binding.ints(SMALL_CTAS_PER_SM * binding.sm_count(device))
