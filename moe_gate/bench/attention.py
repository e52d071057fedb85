"""Times `attend` beside PyTorch's kernels and a plain copy, and each scheduler on the work that it is for."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich import box
from rich.table import Table
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from moe_gate.bench.timing import Call, copy_time, graph_time
from moe_gate.cuda.attention.schedule import SCHEDULERS, force_attention_schedule
from moe_gate.ops import attend

# batch, length, heads, key heads, head size
_DENSE = ((16, 1024, 32, 16, 128), (4, 4096, 32, 16, 128), (1, 16384, 32, 16, 128), (4, 4096, 32, 8, 64))
_DECODE = ((8, 32768, 32, 16, 128), (1, 32768, 32, 8, 128))
_RAGGED_ROWS, _RAGGED_SEGMENTS, _RAGGED_HEADS = 32768, 64, 16


class AttentionResult(NamedTuple):
    work: str
    microseconds: dict[str, float]
    """Ours, then what it is measured against, then ours in other ways."""
    rate: str


@torch.no_grad()
def measure_attention(device: torch.device, dtype: torch.dtype) -> Iterator[AttentionResult]:
    like = torch.empty(0, device=device, dtype=dtype)
    for shape in _DENSE:
        for causal in True, False:
            yield _dense(like, shape, causal)
    yield _ragged(like)
    for shape in _DECODE:
        yield _decode(like, shape)


def make_attention_table(results: Sequence[AttentionResult]) -> Table:
    table = Table("work", "microseconds", "rate", "times as long", box=box.SIMPLE_HEAD)
    for work, times, rate in results:
        ours = times["moe_gate"]
        others = ", ".join(f"{name} {time / ours:.2f}" for name, time in times.items() if name != "moe_gate")
        table.add_row(work, f"{ours:,.1f}", rate, others)
    return table


def write_attention_json(results: Sequence[AttentionResult], device: torch.device, path: Path) -> None:
    about = {"device": torch.cuda.get_device_name(device), "torch": torch.__version__}
    path.write_text(json.dumps(about | {"results": [result._asdict() for result in results]}, indent=2) + "\n")


def _dense(like: Tensor, shape: tuple[int, ...], causal: bool) -> AttentionResult:
    batch, length, heads, key_heads, head_dim = shape
    q, k, v = (_random(like, batch, length, count, head_dim) for count in (heads, key_heads, key_heads))
    ours = partial(attend, q, k, v, causal=causal, backend="cutlass")
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    times = {"moe_gate": _clock(ours, like)}
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        cudnn = partial(F.scaled_dot_product_attention, *heads_first, is_causal=causal, enable_gqa=True)
        times["cuDNN"] = _clock(cudnn, like)
    for scheduler in SCHEDULERS[:3]:
        if scheduler != ("longest_first" if causal else "static"):
            with force_attention_schedule(scheduler):
                times[scheduler] = _clock(ours, like)
    flop = (2 if causal else 4) * batch * length**2 * heads * head_dim
    return AttentionResult(_name(shape) + ", causal" * causal, times, f"{flop / times['moe_gate'] / 1e6:.0f} TFLOP/s")


def _ragged(like: Tensor) -> AttentionResult:
    """Causal segments whose lengths follow Zipf's law in a random order, a quarter of them empty."""
    from torch.nn.attention.varlen import varlen_attn  # Importing it registers operators.

    shares = 1 / torch.arange(1, _RAGGED_SEGMENTS + 1)
    shares[-_RAGGED_SEGMENTS // 4 :] = 0
    order = torch.randperm(_RAGGED_SEGMENTS, generator=torch.Generator().manual_seed(0))
    lengths = (_RAGGED_ROWS * shares / shares.sum()).long()[order]
    bounds, longest = F.pad(lengths.cumsum(0), (1, 0)).to(like.device, torch.int32), int(lengths.max())
    q, k, v = (_random(like, int(lengths.sum()), _RAGGED_HEADS, 128) for _ in range(3))
    ours = partial(attend, q, k, v, causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds, backend="cutlass")
    theirs = partial(varlen_attn, q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0))
    times = {"moe_gate": _clock(ours, like), "varlen_attn": _clock(theirs, like)}
    flop = 2 * int(lengths.square().sum()) * _RAGGED_HEADS * 128
    work = f"{_RAGGED_SEGMENTS} segments of 0 to {longest:,}, causal"
    return AttentionResult(work, times, f"{flop / times['moe_gate'] / 1e6:.0f} TFLOP/s")


def _decode(like: Tensor, shape: tuple[int, ...]) -> AttentionResult:
    batch, length, heads, key_heads, head_dim = shape
    q = _random(like, batch, 1, heads, head_dim)
    k, v = (_random(like, batch, length, key_heads, head_dim) for _ in range(2))
    ours = partial(attend, q, k, v, backend="cutlass")
    # Copying the keys moves as many bytes as reading the keys and the values.
    times = {"moe_gate": _clock(ours, like), "copy": copy_time(k)}
    with force_attention_schedule(splits=1):
        times["unsplit"] = _clock(ours, like)
    return AttentionResult(f"{_name(shape)}, one query", times, f"{times['copy'] / times['moe_gate']:.0%} of copy")


def _name(shape: tuple[int, ...]) -> str:
    return "{} x {:,}, heads {}/{} of {}".format(*shape)


def _random(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).normal_()


def _clock(call: Call, like: Tensor) -> float:
    return graph_time([call], like.device)
