"""The routing rule as one frozen, validated value."""

from dataclasses import dataclass

from moe_gate.settings import check_choice, check_flag, check_integer, check_number, check_positive, plain, store_plain

SCORES = ("softmax", "sigmoid", "sqrt_softplus")
HISTOGRAM_BINS = 1000
"""Of quantile balancing: `kBins` in kernels/router/histogram.cuh."""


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
        experts = check_integer("the number of experts", self.experts, 1)
        num_groups = check_integer("num_groups", self.num_groups, 1)
        if experts % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide the {experts} experts")
        top_groups = check_integer("top_groups", self.top_groups, 1, num_groups, "num_groups")
        store_plain(self, experts=experts, num_groups=num_groups, top_groups=top_groups)
        check_choice("score", self.score, SCORES)
        most_in_group = self.group_size if self.grouped else None
        store_plain(
            self,
            group_top=check_integer("group_top", self.group_top, 1, most_in_group, "the size of a group"),
            top_k=check_integer("top_k", self.top_k, 1, top_groups * self.group_size, "the experts on offer"),
            score=plain(self.score),
            renormalize=check_flag("renormalize", self.renormalize),
            scale=check_number("scale", self.scale),
            softcap=None if self.softcap is None else check_positive("softcap", self.softcap),
            round_logits=check_flag("round_logits", self.round_logits),
        )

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
