"""The routing rule as one frozen, validated value."""

import math
from dataclasses import dataclass

SCORES = ("softmax", "sigmoid", "sqrt_softplus")


@dataclass(frozen=True)
class Rule:
    """How a token's logits become experts and weights. `route` documents the fields."""

    experts: int
    top_k: int
    score: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    group_top: int = 2
    softcap: float | None = None
    round_logits: bool = False

    def __post_init__(self) -> None:
        _check_count("the number of experts", self.experts)
        _check_count("num_groups", self.num_groups)
        if self.experts % self.num_groups:
            raise ValueError(f"num_groups={self.num_groups} must divide the {self.experts} experts")
        _check_count("top_groups", self.top_groups, self.num_groups, "num_groups")
        _check_count("group_top", self.group_top, self.group_size if self.grouped else None, "the size of a group")
        _check_count("top_k", self.top_k, self.top_groups * self.group_size, "the experts on offer")
        if self.score not in SCORES:
            raise ValueError(f"score={self.score!r} must be one of {SCORES}")
        if not _is_finite(self.scale):
            raise ValueError(f"scale={self.scale!r} must be a finite number")
        if self.softcap is not None and not (_is_finite(self.softcap) and self.softcap > 0):
            raise ValueError(f"softcap={self.softcap!r} must be a positive finite number or None")

    def __hash__(self) -> int:
        return 64 * self.experts + self.top_k  # Every call looks a rule up, and a hash of all ten fields is slow.

    @property
    def group_size(self) -> int:
        return self.experts // self.num_groups

    @property
    def grouped(self) -> bool:
        """Whether any group is left out."""
        return self.top_groups < self.num_groups

    @property
    def weighs_by_row(self) -> bool:
        """Whether a weight depends on the logits of experts that were not chosen."""
        return self.score == "softmax" and not self.renormalize


def _check_count(name: str, value: object, most: int | None = None, bound: str = "") -> None:
    if isinstance(value, int) and not isinstance(value, bool) and value >= 1 and (most is None or value <= most):
        return
    allowed = "a positive integer" if most is None else f"an integer from 1 to {most} ({bound})"
    raise ValueError(f"{name}={value!r} must be {allowed}")


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and -math.inf < value < math.inf
