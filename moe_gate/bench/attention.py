"""Times `attend` beside PyTorch's kernels and a plain copy, and each scheduler on the work that it is for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from rich import box
from rich.table import Table
from torch import Tensor
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend, sdpa_kernel

from moe_gate.bench.timing import Call, copy_time, graph_time, wall_time
from moe_gate.cuda.attention.schedule import SCHEDULERS, deterministic_algorithms, force_attention_schedule
from moe_gate.ops import attend, route_blocks


class _Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int

    def __str__(self) -> str:
        name = "{} x {:,}, heads {}/{} of {}".format(*self)
        return name if self.head_dim == self.value_dim else f"{name} and {self.value_dim}"

    @property
    def pairs(self) -> int:
        return self.batch * self.length**2

    def operands(self, like: Tensor, queries: int | None = None) -> list[Tensor]:
        q = _random(like, self.batch, queries or self.length, self.heads, self.head_dim)
        return [q, *(_random(like, self.batch, self.length, self.key_heads, width) for width in self[-2:])]


_DENSE = (
    _Shape(16, 1024, 32, 16, 128, 128),
    _Shape(4, 4096, 32, 16, 128, 128),
    _Shape(1, 16384, 32, 16, 128, 128),
    _Shape(4, 4096, 32, 8, 64, 64),
    _Shape(2, 4096, 32, 32, 192, 128),
    _Shape(4, 4096, 16, 2, 256, 256),
)
_ONE_QUERY = (_Shape(8, 32768, 32, 16, 128, 128), _Shape(1, 32768, 32, 8, 128, 128))
_ROUTED = (_Shape(1, 8192, 64, 4, 128, 128), _Shape(1, 32768, 64, 4, 128, 128))  # MiniMax-M3's heads
_ROUTED_ONE_QUERY = (_Shape(1, 131072, 64, 4, 128, 128), _Shape(32, 32768, 64, 4, 128, 128))
_TOP_K, _BLOCK_SIZE = 16, 128
_RAGGED_ROWS, _RAGGED_HEADS = 32768, 16

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Work(NamedTuple):
    name: str
    operands: list[Tensor]
    ours: Attention
    theirs: Attention
    pairs: float
    """Of a query and a key that it sees."""


class AttentionResult(NamedTuple):
    work: str
    microseconds: dict[str, float]
    """Ours, then what it is measured against, then ours in other ways."""
    rate: str


@torch.no_grad()
def measure_forward(device: torch.device, dtype: torch.dtype) -> Iterator[AttentionResult]:
    like = torch.empty(0, device=device, dtype=dtype)
    for shape in _DENSE:
        for causal in True, False:
            yield _dense(like, shape, causal)
    yield _forward(like, "varlen_attn", _ragged_work(like, 64))
    for shape in _ONE_QUERY:
        yield _one_query(like, shape)
    for shape in _ROUTED:
        yield _forward(like, "dense", _routed_work(like, shape))
    for shape in _ROUTED_ONE_QUERY:
        yield _forward(like, "dense", _routed_work(like, shape, queries=1))
    for shape in _ROUTED:
        yield _routing(like, shape)


def measure_backward(device: torch.device, dtype: torch.dtype) -> Iterator[AttentionResult]:
    """Causal attention's backward pass alone."""
    like = torch.empty(0, device=device, dtype=dtype)
    for shape in _DENSE:
        ours, cudnn = partial(attend, causal=True, backend="cutlass"), partial(_cudnn, causal=True)
        yield _backward("cuDNN", _Work(f"{shape}, causal", shape.operands(like), ours, cudnn, shape.pairs / 2))
    for segments in 64, 2048:
        yield _backward("varlen_attn", _ragged_work(like, segments))
    for shape in _ROUTED:
        yield _backward("dense", _routed_work(like, shape))


def make_table(results: Sequence[AttentionResult]) -> Table:
    table = Table("work", "microseconds", "rate", "times as long", box=box.SIMPLE_HEAD)
    for work, times, rate in results:
        ours = times["moe_gate"]
        others = ", ".join(f"{name} {time / ours:.2f}" for name, time in times.items() if name != "moe_gate")
        table.add_row(work, f"{ours:,.1f}", rate, others)
    return table


def _dense(like: Tensor, shape: _Shape, causal: bool) -> AttentionResult:
    operands = shape.operands(like)
    ours = partial(attend, *operands, causal=causal, backend="cutlass")
    times = {"moe_gate": _clock(ours, like)}
    with contextlib.suppress(_RefusedError):
        times["cuDNN"] = _clock(partial(_cudnn, *operands, causal=causal), like)
    for scheduler in SCHEDULERS[:3]:
        if scheduler != ("longest_first" if causal else "static"):
            with force_attention_schedule(scheduler):
                times[scheduler] = _clock(ours, like)
    flop = (1 if causal else 2) * shape.pairs * shape.heads * (shape.head_dim + shape.value_dim)
    return AttentionResult(str(shape) + ", causal" * causal, times, _rate(flop, times))


def _forward(like: Tensor, peer: str, work: _Work) -> AttentionResult:
    name, operands, ours, theirs, pairs = work
    times = {"moe_gate": _clock(partial(ours, *operands), like), peer: _clock(partial(theirs, *operands), like)}
    q, _, v = operands
    return AttentionResult(name, times, _rate(2 * pairs * q.shape[-2] * (q.shape[-1] + v.shape[-1]), times))


def _routing(like: Tensor, shape: _Shape) -> AttentionResult:
    """MiniMax-M3's indexer, which has a query for each key head and one key."""
    q, k = (_random(like, shape.batch, shape.length, heads, shape.head_dim) for heads in (shape.key_heads, 1))
    ours = partial(route_blocks, q, k, _TOP_K, block_size=_BLOCK_SIZE, backend="cutlass")
    times = {"moe_gate": _clock(ours, like), "mean pool": _clock(partial(ours, pool="mean"), like)}
    name = f"route_blocks, {shape.batch} x {shape.length:,}, heads {shape.key_heads}/1 of {shape.head_dim}"
    return AttentionResult(name, times, _rate(shape.pairs * shape.key_heads * shape.head_dim, times))


def _routed_work(like: Tensor, shape: _Shape, queries: int | None = None) -> _Work:
    """Each query takes its own block and others at random. The peer is `attend` on all the keys."""
    positions = torch.arange(shape.length - (queries or shape.length), shape.length, device=like.device)
    scores = _random(like.float(), shape.batch, len(positions), shape.key_heads, shape.length // _BLOCK_SIZE)
    ids, own = torch.arange(scores.shape[-1], device=scores.device), positions.to(scores.device) // _BLOCK_SIZE
    ahead = ids - own[:, None, None]
    blocks = scores.masked_fill_(ahead > 0, -torch.inf).masked_fill_(ahead == 0, torch.inf).topk(_TOP_K).indices.int()
    pairs = (positions // _BLOCK_SIZE).clamp(max=_TOP_K - 1) * _BLOCK_SIZE + positions % _BLOCK_SIZE + 1
    dense = partial(attend, causal=True, backend="cutlass")
    name = f"{shape}, {_TOP_K} blocks of {_BLOCK_SIZE}" + (", one query" if queries else "")
    ours = partial(dense, blocks=blocks, block_size=_BLOCK_SIZE)
    return _Work(name, shape.operands(like, queries), ours, dense, shape.batch * int(pairs.sum()))


def _ragged_work(like: Tensor, segments: int) -> _Work:
    """Causal segments whose lengths follow Zipf's law in a random order, a quarter of them empty."""
    from torch.nn.attention.varlen import varlen_attn  # Importing it registers operators.

    fractions = 1 / torch.arange(1, segments + 1)
    fractions[-segments // 4 :] = 0
    order = torch.randperm(segments, generator=torch.Generator().manual_seed(0))
    lengths = (_RAGGED_ROWS * fractions / fractions.sum()).long()[order]
    bounds, longest = F.pad(lengths.cumsum(0), (1, 0)).to(like.device, torch.int32), int(lengths.max())
    operands = [_random(like, int(lengths.sum()), _RAGGED_HEADS, 128) for _ in range(3)]
    ours = partial(attend, causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds, backend="cutlass")

    def theirs(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0))

    name = f"{segments:,} segments of 0 to {longest:,}, causal"
    return _Work(name, operands, ours, theirs, int(lengths.square().sum()) / 2)


def _backward(peer: str, work: _Work) -> AttentionResult:
    name, operands, ours, theirs, pairs = work
    times = {"moe_gate": _backward_clock(ours, operands)}
    with contextlib.suppress(_RefusedError):
        times[peer] = _backward_clock(theirs, operands)
    with deterministic_algorithms():
        times["deterministic"] = _backward_clock(ours, operands)
    q, _, v = operands
    return AttentionResult(name, times, _rate(2 * pairs * q.shape[-2] * (3 * q.shape[-1] + 2 * v.shape[-1]), times))


def _one_query(like: Tensor, shape: _Shape) -> AttentionResult:
    q, k, v = shape.operands(like, queries=1)
    ours = partial(attend, q, k, v, backend="cutlass")
    # Copying the keys moves as many bytes as reading the keys and the values.
    times = {"moe_gate": _clock(ours, like), "copy": copy_time(k)}
    with force_attention_schedule(splits=1):
        times["unsplit"] = _clock(ours, like)
    return AttentionResult(f"{shape}, one query", times, f"{times['copy'] / times['moe_gate']:.0%} of copy")


class _RefusedError(Exception):
    """cuDNN has no kernel for these heads."""


def _cudnn(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if not torch.backends.cuda.can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, causal, True)):
        raise _RefusedError
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def _rate(flop: float, times: dict[str, float]) -> str:
    return f"{flop / times['moe_gate'] / 1e6:.0f} TFLOP/s"


def _random(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).normal_()


def _clock(call: Call, like: Tensor) -> float:
    return graph_time([call], like.device)


def _backward_clock(attention: Attention, operands: list[Tensor]) -> float:
    q, k, v = (operand.detach().requires_grad_() for operand in operands)
    out = attention(q, k, v)
    return wall_time([partial(torch.autograd.grad, out, (q, k, v), torch.randn_like(out), retain_graph=True)], q.device)
