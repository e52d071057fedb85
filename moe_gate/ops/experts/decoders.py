"""Remembers the calls of `apply_experts` that a `Decoder` serves, so that their like skip every check and choice."""

from typing import Any

import torch
from torch import Tensor

from moe_gate.cuda.experts.decode import Decoder, Operands, can_decode
from moe_gate.operators import is_plain
from moe_gate.torch_internals import any_requires_grad

_MOST_DECODERS = 4096

_decoders: dict[tuple[Any, ...], Decoder] = {}


def decode(operands: Operands, *settings: Any) -> Tensor | None:
    """The result, if a call like this was remembered. Nothing is known of the arguments yet."""
    if not _is_inference(operands):
        return None
    try:
        decoder = _decoders.get(_signature(operands, settings))
    except (AttributeError, TypeError, RuntimeError):  # The checks will name the argument.
        return None
    return None if decoder is None else decoder(operands)


def remember(operands: Operands, code: str, weigh_inputs: bool, *settings: Any) -> None:
    """For a call that has passed the checks, and goes to the grouped GEMMs."""
    if _is_inference(operands) and can_decode(operands):
        if len(_decoders) >= _MOST_DECODERS:
            _decoders.clear()
        signature = _signature(operands, (code, weigh_inputs, *settings))
        if signature not in _decoders:
            _decoders[signature] = Decoder(operands, code, weigh_inputs)


def _is_inference(operands: Operands) -> bool:
    return is_plain(*operands) and not (torch.is_grad_enabled() and any_requires_grad(*operands))


def _signature(operands: Operands, settings: tuple[Any, ...]) -> tuple[Any, ...]:
    layouts = [None if each is None else (each.shape, each.stride(), each.dtype, each.device) for each in operands]
    return *settings, *layouts
