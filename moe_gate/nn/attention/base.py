"""What the attention layers share: settings, rotary embeddings, padding, documents and the cache."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gate import stored
from moe_gate.interop.torch_internals import module_attribute
from moe_gate.nn.attention.cache import KeyValueCache
from moe_gate.nn.checks import check_placement
from moe_gate.nn.documents import first_tokens, split_segments
from moe_gate.nn.gates.gate import Gate
from moe_gate.ops import attend
from moe_gate.ops.attention.heads import Rotary, rotate
from moe_gate.ops.autocast import is_autocasting
from moe_gate.ops.checks import BACKENDS, as_mask, check_kind, check_local_tokens, check_tensor
from moe_gate.reference.precision import working_dtype
from moe_gate.routing import Routing
from moe_gate.settings import check_choice, check_flag, check_integer, check_positive, check_type

_NORM_EPSILON = 1e-6


class Places(NamedTuple):
    """Where the `[batch, length]` tokens of one call lie in their sequences."""

    real: Tensor
    is_masked: bool
    rotary: Rotary | None
    first: Tensor | None
    """The column where each token's document begins, if the rows are packed."""
    cache: KeyValueCache | None

    def zero_masked(self, x: Tensor) -> Tensor:
        return torch.where(self.real[..., None], x, 0) if self.is_masked else x


class Attention(nn.Module):
    """The base of every attention layer."""

    def __init__(
        self, num_heads: int, head_dim: int, causal: bool, window: int | None, rope_theta: float | None, backend: str
    ) -> None:
        super().__init__()
        self.num_heads = check_integer("num_heads", num_heads, 1)
        self.head_dim = check_integer("head_dim", head_dim, 1)
        self.causal = check_flag("causal", causal)
        self.window = None if window is None else check_integer("window", window, 1)
        self.rope_theta = None if rope_theta is None else check_positive("rope_theta", rope_theta)
        self.backend: str = check_choice("backend", backend, BACKENDS)
        if self.window and not self.causal:
            raise ValueError(f"window={window} needs causal=True")
        if self.rope_theta and self.head_dim % 2:
            raise ValueError(f"head_dim={head_dim} must be even, unless rope_theta=None")

    def reset_parameters(self) -> None:
        """Draws each projection as `nn.Linear` does. A bias starts at zero, and a gain at one."""
        self._reset_projections()

    def extra_repr(self) -> str:
        names = ("num_heads", "head_dim", "causal", "window", "rope_theta", *["qk_norm"] * self.qk_norm, "backend")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _parameter(self, *shape: int, device: torch.device | str | None, dtype: torch.dtype | None) -> nn.Parameter:
        check_placement(device, dtype)
        return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

    def _add_norms(self, qk_norm: bool, device: torch.device | str | None, dtype: torch.dtype | None) -> None:
        self.qk_norm = check_flag("qk_norm", qk_norm)
        if qk_norm:
            self.q_norm, self.k_norm = (self._parameter(self.head_dim, device=device, dtype=dtype) for _ in range(2))

    def _reset_projections(self) -> None:
        for parameter in self.parameters(recurse=False):
            bound = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.0
            nn.init.uniform_(parameter, -bound, bound)
        for gain in (self.q_norm, self.k_norm) if self.qk_norm else ():
            nn.init.ones_(gain)

    def _normalise_and_rotate(self, q: Tensor, k: Tensor, rotary: Rotary | None) -> tuple[Tensor, Tensor]:
        if self.qk_norm:
            q, k = _normalise(q, self.q_norm), _normalise(k, self.k_norm)
        return rotate(q, rotary, self.backend), rotate(k, rotary, self.backend)

    def _place(
        self,
        x: Tensor,
        mask: Tensor | None,
        cache: KeyValueCache | None,
        rotary: Rotary | None,
        documents: Tensor | None,
    ) -> Places:
        """Checks a call. It changes nothing, so it comes before a gate counts the tokens."""
        self._check(x, cache, rotary)
        if documents is not None and cache is not None:
            raise ValueError("documents cannot be used with a cache, which holds one sequence in each row")
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else as_mask(mask, x)
        earlier = 0 if cache is None else cache._admit(self, real)[:, None]
        first = None if documents is None else first_tokens(documents, real)
        if rotary is None and self.rope_theta is not None:
            counts = real.cumsum(1)
            positions = earlier + counts - (1 if first is None else counts.gather(1, first))
            steps = torch.arange(0, self.head_dim, 2, device=x.device, dtype=working_dtype(x))
            angles = positions[..., None] * self.rope_theta ** (-steps.repeat(2) / self.head_dim)
            rotary = angles.cos(), angles.sin()
        return Places(real, mask is not None, rotary, first, cache)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **lengths: Any) -> Tensor:
        return attend(q, k, v, causal=self.causal, window=self.window, backend=self.backend, **lengths)

    def _attend_tokens(self, q: Tensor, k: Tensor, v: Tensor, places: Places) -> Tensor:
        """Attention on `[batch, length, heads, head_dim]`."""
        if places.is_masked or places.cache is not None:
            return self._attend_real(q, k, v, places)
        return self._attend(q, k, v) if places.first is None else self._attend_documents(q, k, v, places.first)

    def _attend_documents(self, q: Tensor, k: Tensor, v: Tensor, first: Tensor) -> Tensor:
        """Without padding, the tokens are packed as they lie."""
        tokens = torch.arange(first.numel(), device=first.device)
        bounds = split_segments(tokens // max(first.shape[1], 1), first.flatten(), tokens.new_full((), first.numel()))
        queries, keys, values = (each.flatten(0, 1) for each in (q, k, v))
        return self._attend(queries, keys, values, cu_seqlens_q=bounds, cu_seqlens_k=bounds).view(q.shape)

    def _attend_real(self, q: Tensor, k: Tensor, v: Tensor, places: Places) -> Tensor:
        """Packs the real tokens first, so that padding may lie anywhere and no shape depends on it."""
        real, first, cache = places.real, places.first, places.cache
        order = real.flatten().byte().argsort(descending=True, stable=True)
        bounds = F.pad(real.sum(1).cumsum(0), (1, 0))
        if first is not None:
            bounds = split_segments(order // max(real.shape[1], 1), first.flatten()[order], bounds[-1])
        queries, keys, values = (each.flatten(0, 1).index_select(0, order) for each in (q, k, v))
        heads = self._attend_segments(queries, keys, values, bounds, cache, order, real.shape[1])
        return torch.empty_like(heads).index_copy_(0, order, heads).view(q.shape)

    def _attend_segments(
        self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, cache: KeyValueCache | None, tokens: Tensor, length: int
    ) -> Tensor:
        """Attention within each segment of packed rows, and over what the cache holds of that segment.

        `tokens` are the rows' places among the call's `[batch * length]`.
        """
        if cache is None:
            return self._attend(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
        k, v, starts, used = cache._extend(k, v, bounds, tokens % max(length, 1))
        return self._attend(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=starts, seqused_k=used)

    def _check(self, x: Tensor, cache: KeyValueCache | None, rotary: Rotary | None) -> None:
        check_tensor("x", x)
        check_local_tokens(x)
        if x.ndim != 3:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [batch, length, hidden]")
        if not is_autocasting(x):
            check_kind("x", x, (module_attribute(self, "o_proj").dtype,), x.device)
        batch, length, _ = x.shape
        if cache is not None:
            check_type("cache", cache, KeyValueCache, "a KeyValueCache")
            if not self.causal:
                raise ValueError("a cache needs a layer with causal=True")
        if rotary is not None:
            allowed = (batch, length, self.head_dim), (1, length, self.head_dim)
            tables = rotary if isinstance(rotary, tuple | list) and len(rotary) == 2 else [None]
            if self.head_dim % 2 or not all(isinstance(table, Tensor) and table.shape in allowed for table in tables):
                raise ValueError(f"rotary must be (cos, sin), each {list(allowed[0])} or a batch of 1, of even width")


class ExpertAttention(Attention):
    """The base of `MixtureOfAttention` and `RoutedAttention`, in which a gate chooses the experts."""

    def __init__(
        self,
        gate: Gate,
        num_heads: int,
        head_dim: int,
        causal: bool,
        window: int | None,
        rope_theta: float | None,
        backend: str | None,
    ) -> None:
        check_type("gate", gate, Gate, "a TopKGate or an ExpertChoiceGate")
        backend = getattr(gate, "backend", "auto") if backend is None else backend
        super().__init__(num_heads, head_dim, causal, window, rope_theta, backend)
        self.gate = gate

    def reset_parameters(self) -> None:
        """Resets the gate too."""
        self.gate.reset_parameters()
        super().reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored.upgrade_attention(state))

    def _parameter(self, *shape: int, device: torch.device | str | None, dtype: torch.dtype | None) -> nn.Parameter:
        check_placement(device, dtype)
        return nn.Parameter(self.gate.weight.new_empty(shape, device=device, dtype=dtype))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        *,
        cache: KeyValueCache | None = None,
        rotary: Rotary | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        """Maps `[batch, length, hidden]`. Masked tokens are seen by none, take no position, and give zero.

        `indices` goes to the gate, and `rotary` is your own `(cos, sin)` in place of `rope_theta`'s.
        `documents` is `[batch, length]` integers, and a run of equal ones is attended to as a sequence of its own.
        """
        places = self._place(x, mask, cache, rotary, documents)
        given = {} if indices is None else {"indices": indices}
        if documents is not None and getattr(self.gate, "sequence_balance_coeff", False):
            given["documents"] = documents
        y = self._run_experts(x, self.gate(x, mask, **given), places)
        if cache is not None:
            cache._commit(self, places.real)
        return y

    def _run_experts(self, x: Tensor, routing: Routing, places: Places) -> Tensor:
        raise NotImplementedError


def check_key_heads(num_key_value_heads: int | None, num_heads: int) -> int:
    key_heads = num_heads if num_key_value_heads is None else num_key_value_heads
    key_heads = check_integer("num_key_value_heads", key_heads, 1)
    if num_heads % key_heads:
        raise ValueError(f"num_key_value_heads={key_heads} must divide num_heads={num_heads}")
    return key_heads


def _normalise(heads: Tensor, gain: Tensor) -> Tensor:
    """Under autocast the gain may be wider than the heads, and PyTorch may widen the result."""
    return F.rms_norm(heads, gain.shape, gain.to(heads.dtype), _NORM_EPSILON).to(heads.dtype)
