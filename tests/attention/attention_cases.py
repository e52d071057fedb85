"""Attention with the whole matrix of scores, written apart from the package's, and ways to compare with it."""

import contextlib
import itertools

import pytest
import torch

import moe_gate
from moe_gate.cuda.attention.schedule import force_attention_schedule

WAYS = ("torch", "cutlass", "single", "static", "longest_first", "split")
HEAD_DIMS = (64, 128, (192, 128), 256)  # one for each tiling


def on(*ways):
    on_kernel = pytest.mark.gpu, pytest.mark.hopper
    params = [pytest.param(Way(way), id=way, marks=() if way == "torch" else on_kernel) for way in ways]
    return pytest.mark.parametrize("way", params)


class Way:
    """The definition on the CPU, or the kernel with its own or a forced schedule."""

    def __init__(self, name):
        self.name = name
        self.device, self.backend = ("cpu", "torch") if name == "torch" else ("cuda", "cutlass")

    def operands(self, batch, queries, keys, heads=4, key_heads=2, head_dim=64, dtype=torch.bfloat16):
        """Packed if `batch` is None. A pair for `head_dim` is the keys' and the values'."""
        generator, lead = torch.Generator(self.device).manual_seed(0), () if batch is None else (batch,)
        head_dim, value_dim = head_dim if isinstance(head_dim, tuple) else (head_dim, head_dim)
        shapes = (queries, heads, head_dim), (keys, key_heads, head_dim), (keys, key_heads, value_dim)
        return [torch.randn(*lead, *shape, generator=generator, device=self.device).to(dtype) for shape in shapes]

    def sinks(self, heads):
        """From negligible to dominant."""
        return torch.linspace(-3, 9, heads, device=self.device)

    def blocks(self, q, k, top_k, count):
        """Ids below `count` in any order, some repeated, and some that are no block's."""
        generator = torch.Generator(self.device).manual_seed(2)
        shape = *q.shape[:-2], k.shape[-2], top_k
        return torch.randint(-1, count + 1, shape, generator=generator, device=self.device, dtype=torch.int32)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def packing(self, query_lengths, key_lengths, first=0):
        q, k = (self.ints(list(itertools.accumulate(each, initial=first))) for each in (query_lengths, key_lengths))
        return {"cu_seqlens_q": q, "cu_seqlens_k": k}

    def attend(self, *operands, **options):
        forced = contextlib.nullcontext()
        if self.name not in ("torch", "cutlass"):
            forced = force_attention_schedule(*((None, 3) if self.name == "split" else (self.name, 1)))
        with forced:
            return moe_gate.attend(*operands, backend=self.backend, **options)

    def check(self, q, k, v, **options):
        """Each row may have twice the error of PyTorch's worst in the operands' dtype."""
        out, lse = self.attend(q, k, v, return_lse=True, **options)
        exact, exact_lse = oracle(q.double(), k.double(), v.double(), **options)
        assert_within(out, exact, oracle(q, k, v, **options)[0])
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=1e-5)
        return out, lse

    def check_gradients(self, q, k, v, with_lse=False, sinks=None, **options):
        """Rows that see no key get a gradient of NaN, which must reach nothing."""
        d_out = torch.randn(*q.shape[:-1], v.shape[-1], generator=torch.Generator().manual_seed(1)).to(q)

        def gradients(function, dtype, poison=0.0, **more):
            leaves = [operand.detach().to(dtype).requires_grad_() for operand in (q, k, v)]
            if sinks is not None:
                leaves.append(more.setdefault("sinks", sinks.detach().to(dtype).requires_grad_()))
            out, lse = function(*leaves[:3], **options, **more)
            loss = (out * d_out.masked_fill((out == 0).all(-1, keepdim=True), poison)).sum()
            loss = loss + (lse.nan_to_num(neginf=0).sin().sum() if with_lse else 0)
            if not loss.requires_grad:  # The oracle met no sequence.
                return [torch.zeros_like(leaf) for leaf in leaves]
            return torch.autograd.grad(loss, leaves, materialize_grads=True)

        ours = gradients(self.attend, q.dtype, torch.nan, return_lse=True)
        for results in zip(ours, gradients(oracle, torch.float64), gradients(oracle, q.dtype), strict=True):
            assert_within(*results, times=3, floor=1e-4 if q.element_size() == 2 else 1e-12)
        return ours


def assert_within(result, exact, plain, times=2, floor=1e-12):
    assert (result.shape, result.dtype) == (plain.shape, plain.dtype)
    if exact.numel():
        allowed = times * (plain - exact).abs().max() + torch.finfo(result.dtype).eps * exact.abs().max()
        torch.testing.assert_close(result.double(), exact, atol=allowed.item() + floor, rtol=0)


def oracle(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, blocks=None, **options):
    """The result and the log-sum-exp, in the operands' dtype."""
    if cu_seqlens_q is not None:
        return _packed_oracle(q, k, v, cu_seqlens_q, cu_seqlens_k, blocks, **options)
    bounds = [torch.arange(len(q) + 1) * length for length in (q.shape[1], k.shape[1])]
    blocks = None if blocks is None else blocks.flatten(0, 1)
    out, lse = _packed_oracle(*(t.flatten(0, 1) for t in (q, k, v)), *bounds, blocks, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _packed_oracle(
    q, k, v, q_ends, k_ends, blocks, causal=False, window=None, scale=None, seqused_k=None, sinks=None, block_size=128
):
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_full((q.shape[1], q.shape[0]), -torch.inf)
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    spans = zip(itertools.pairwise(q_ends.tolist()), itertools.pairwise(k_ends.tolist()), strict=True)
    for number, ((a, b), (c, end)) in enumerate(spans):
        d = end if seqused_k is None else min(end, c + int(seqused_k[number]))
        seen = torch.ones(b - a, d - c, dtype=torch.bool, device=q.device)
        if causal or window:
            seen = seen.tril((d - c) - (b - a))
        if window:
            seen = seen.triu((d - c) - (b - a) - window + 1)
        if blocks is not None:
            chosen = (blocks[a:b, :, :, None] == torch.arange(d - c, device=q.device) // block_size).any(2)
            seen = seen & chosen.transpose(0, 1).repeat_interleave(q.shape[1] // blocks.shape[1], 0)
        some = seen.any(-1)
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * (scale or q.shape[-1] ** -0.5)
        if sinks is not None:
            column = sinks.to(q.dtype)[:, None, None].expand(-1, b - a, 1)
            scores = torch.cat([column, scores.masked_fill(~seen, -torch.inf)], -1)
            out[a:b] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., 1:], v[c:d])
            lse[:, a:b] = scores.logsumexp(-1)
            continue
        scores = scores.masked_fill(~seen & some[..., None], -torch.inf)
        out[a:b] = torch.einsum("hqk,khd->qhd", scores.softmax(-1) * some[..., None], v[c:d])
        lse[:, a:b] = scores.logsumexp(-1).masked_fill(~some, -torch.inf)
    return out, lse
