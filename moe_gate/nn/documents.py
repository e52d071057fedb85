"""The one definition of a document, for rows into which several are packed.

A document is a run of real tokens with equal ids. Masked tokens are passed over, whatever their ids. No shape here
depends on the documents, so the host never waits for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_gate.ops.checks import INTEGERS, check_operand


def first_tokens(documents: Tensor, real: Tensor) -> Tensor:
    """`[..., length]`: for each real token, the column where its document begins."""
    check_operand("documents", documents, INTEGERS, real.device, real.shape)
    documents = documents.long()  # `gather` takes no unsigned integers but bytes.
    columns, previous = _columns_and_previous(real)
    begins = real & ((previous < 0) | (documents != documents.gather(-1, previous.clamp(min=0))))
    return torch.where(begins, columns, 0).cummax(-1).values


def ids_from_positions(positions: Tensor, real: Tensor) -> Tensor:
    """`[..., length]` document ids, with a new one wherever the positions of real tokens do not go on by one.

    The masked tokens in between may or may not have been counted.
    """
    columns, previous = _columns_and_previous(real)
    steps = positions - positions.gather(-1, previous.clamp(min=0))
    return (real & (steps != 1) & (steps != columns - previous)).cumsum(-1)


def _columns_and_previous(real: Tensor) -> tuple[Tensor, Tensor]:
    """The columns, and for each token the column of the last real token before it, or -1."""
    columns = torch.arange(real.shape[-1], device=real.device)
    return columns, F.pad(torch.where(real, columns, -1), (1, 0), value=-1).cummax(-1).values[..., :-1]


def split_segments(segments: Tensor, first: Tensor, end: Tensor) -> Tensor:
    """The `[rows + 1]` bounds of the runs in which neither `segments` nor `first` changes, up to row `end`.

    Each row could be a run of its own, so that is their number, and the last ones are empty.
    """
    rows = torch.arange(segments.shape[0] + 1, device=segments.device)
    begins = (segments != segments.roll(1)) | (first != first.roll(1))
    runs = (begins & (rows[:-1] > 0)).cumsum(0)
    return torch.searchsorted(runs, rows).minimum(end)
