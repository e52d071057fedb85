"""Documents packed into one row, as segments for `attend`. No shape depends on them, so the host never waits."""

import torch
import torch.nn.functional as F
from torch import Tensor


def first_tokens(documents: Tensor, real: Tensor) -> Tensor:
    """`[batch, length]`: for each real token, the column where its document begins. Masked tokens are passed over."""
    columns = torch.arange(documents.shape[1], device=documents.device)
    previous = F.pad(torch.where(real, columns, -1), (1, 0), value=-1).cummax(1).values[:, :-1]
    begins = real & ((previous < 0) | (documents != documents.gather(1, previous.clamp(min=0))))
    return torch.where(begins, columns, 0).cummax(1).values


def split_segments(segments: Tensor, first: Tensor, end: Tensor) -> Tensor:
    """The `[rows + 1]` bounds of the runs in which neither `segments` nor `first` changes, up to row `end`.

    Each row could be a run of its own, so that is their number, and the last ones are empty.
    """
    rows = torch.arange(segments.shape[0] + 1, device=segments.device)
    begins = (segments != segments.roll(1)) | (first != first.roll(1))
    runs = (begins & (rows[:-1] > 0)).cumsum(0)
    return torch.searchsorted(runs, rows).minimum(end)
