"""What a router returns."""

from typing import Any, NamedTuple

from torch import Tensor


class Routing(NamedTuple):
    """Each token's experts and their weights.

    A named tuple, because that is what autograd, checkpointing, DDP and `torch.compile` all see through.
    """

    weights: Tensor
    """`[..., K]`, float32 (float64 for float64 input)."""
    indices: Tensor
    """`[..., K]`, best first."""
    num_experts: int
    kept: Tensor | None = None
    """`[..., K]`, false for the slots of masked tokens and for dropped slots. None when all are kept."""
    logits: Tensor | None = None
    """`[..., experts]`, after rounding and softcap, zero for masked tokens. Needs `return_logits=True`."""
    counts: Tensor | None = None
    """`[experts]`, int64: how many real tokens chose each expert. Needs `stats=True`, as do the next three."""
    shares: Tensor | None = None
    """`[experts]`: the mean over real tokens of each expert's share of the scores. Differentiable."""
    balance: Tensor | None = None
    """The scalar behind `balance_loss()`."""
    z: Tensor | None = None
    """The scalar behind `z_loss()`."""
    dropped: Tensor | None = None
    """`[..., K]`, true for the slots that a capacity limit took from real tokens. None without a limit."""
    histogram: Tensor | None = None
    """`[experts, 1000]`, int32: what this call adds for quantile balancing. Only such a gate fills it, in training."""

    def dense(self) -> Tensor:
        """`[..., experts]`: the kept slots' weights in their experts' columns, and zero elsewhere."""
        zeros = self.weights.new_zeros(*self.weights.shape[:-1], self.num_experts)
        if self.kept is None:
            return zeros.scatter_add(-1, self.indices.long(), self.weights)
        return zeros.scatter_add(-1, self.indices.long() * self.kept, self.weights.where(self.kept, 0))

    def balance_loss(self) -> Tensor:
        """The Switch Transformer loss, scaled to be 1 at perfect balance."""
        return _needs_stats(self.balance, "balance_loss")

    def z_loss(self) -> Tensor:
        """The mean over real tokens of `logsumexp(logits) ** 2`."""
        return _needs_stats(self.z, "z_loss")

    def replace(self, **fields: Any) -> "Routing":
        """A copy with some fields changed. torch 2.11 cannot compile a function that returns `_replace`'s result."""
        current: dict[str, Any] = dict(zip(Routing._fields, self, strict=True))
        return Routing(**(current | fields))


def _needs_stats(loss: Tensor | None, name: str) -> Tensor:
    if loss is None:
        raise ValueError(f"{name}() needs a routing made with stats=True")
    return loss
