"""`TopKGate`: `route` as a module, with what training needs."""

import dataclasses
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_gate.interop.torch_internals import module_attribute
from moe_gate.nn.checks import check_group
from moe_gate.nn.gates.by_hand import for_logging, mark_as_used
from moe_gate.nn.gates.capacity import DROP_POLICIES, limit_capacity
from moe_gate.nn.gates.checkpointing import may_train
from moe_gate.nn.gates.gate import Gate
from moe_gate.nn.gates.losses import global_balance_loss
from moe_gate.nn.gates.router import optional, scheduled
from moe_gate.nn.gates.sinkhorn import sinkhorn_choice
from moe_gate.ops.checks import FLOATS, check_kind, check_tensor
from moe_gate.ops.router.verbs import route_by_rule
from moe_gate.options import RouterOptions
from moe_gate.presets import PRESETS
from moe_gate.reference.router.quantile import check_quantile_rule
from moe_gate.routing import Routing
from moe_gate.rule import Rule
from moe_gate.settings import check_choice, check_flag, check_integer, check_not_negative, check_positive, check_type

_CANNOT_LEARN = (
    "with top_k=1, renormalizing makes every weight 1, so the gate cannot learn from the task: "
    "set renormalize=False, or pass renormalize=True to the constructor if you mean it"
)
# The settings that can rule each other out.
_EXCLUSIVE = ("rule", "selection_bias", "balancing", "sinkhorn_iterations", "batch_invariant", "capacity_factor")


def _rule_field(name: str) -> Any:
    """An attribute of the gate that reads and replaces one field of its `rule`."""

    def replace(gate: "TopKGate", value: Any) -> None:
        rule = dataclasses.replace(gate.rule, **{name: value})
        if rule.top_k == 1 != gate.rule.top_k and rule.renormalize:
            raise ValueError(_CANNOT_LEARN)
        gate.rule = rule

    return property(lambda gate: getattr(gate.rule, name), replace)


class TopKGate(Gate):
    """Sends each token to its `top_k` best experts.

    The options from `score` to `backend` are those of `route`. `renormalize` is true by default, but with `top_k=1`
    it must be given. Each option is also an attribute, and an assignment is checked as the constructor's argument is.

    Args:
        hidden_size: The size of a token.
        num_experts: The number of experts.
        top_k: Experts per token.
        bias: Learn a bias for the logits.
        selection_bias: Keep a float32 buffer that steers the choice of experts; see `update_selection_bias`.
        balancing: How that function moves the bias: "sign" by a fixed step, or "quantile" towards an even load.
        balance_coeff: Train with this multiple of the balance loss; see `add_auxiliary_losses`.
        balance_group: Take that loss over the tokens of this process group, not only over this rank's.
        sequence_balance_coeff: Train with this multiple of the per-sequence balance loss.
        z_coeff: Train with this multiple of the z-loss.
        capacity_factor: Drop what exceeds this multiple of an even load; see `limit_capacity`.
        drop_by: "position", or "weight", which is not causal.
        jitter: In training, multiply the input by uniform noise from `1 - jitter` to `1 + jitter`.
        sinkhorn_iterations: In training, choose experts after this many rounds of Sinkhorn balancing.
        track_load: In training, count each expert's tokens in `load`. By default only a gate that balances, or has
            `stats`, spends the launches on it.
    """

    has_auxiliary_losses = True
    _setting_checks = Gate._setting_checks | {
        "rule": partial(check_type, kind=Rule, description="a Rule"),
        "stats": check_flag,
        "batch_invariant": check_flag,
        "capacity_factor": optional(check_positive),
        "drop_by": partial(check_choice, allowed=DROP_POLICIES),
        "jitter": scheduled(partial(check_not_negative, below=1)),
        "sinkhorn_iterations": optional(partial(check_integer, least=0)),
    }

    selection_bias: Tensor | None
    top_k = _rule_field("top_k")
    score = _rule_field("score")
    renormalize = _rule_field("renormalize")
    scale = _rule_field("scale")
    num_groups = _rule_field("num_groups")
    top_groups = _rule_field("top_groups")
    group_top = _rule_field("group_top")
    softcap = _rule_field("softcap")
    round_logits = _rule_field("round_logits")

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        bias: bool = False,
        selection_bias: bool = False,
        *,
        score: str = "softmax",
        renormalize: bool | None = None,
        scale: float = 1.0,
        num_groups: int = 1,
        top_groups: int = 1,
        group_top: int = 2,
        softcap: float | None = None,
        round_logits: bool = False,
        return_logits: bool = False,
        stats: bool = False,
        index_dtype: torch.dtype = torch.int64,
        batch_invariant: bool = False,
        backend: str = "auto",
        balancing: str = "sign",
        balance_coeff: float = 0.0,
        balance_group: "dist.ProcessGroup | None" = None,
        sequence_balance_coeff: float = 0.0,
        z_coeff: float = 0.0,
        capacity_factor: float | None = None,
        drop_by: str = "position",
        jitter: float = 0.0,
        sinkhorn_iterations: int = 0,
        track_load: bool | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, num_experts, bias, False if track_load is None else track_load, device, dtype)
        check_flag("selection_bias", selection_bias)
        self.register_buffer(
            "selection_bias", torch.empty(num_experts, device=device, dtype=torch.float32) if selection_bias else None
        )
        normalized = True if renormalize is None else renormalize
        self.rule = Rule(
            num_experts, top_k, score, normalized, scale, num_groups, top_groups, group_top, softcap, round_logits
        )
        if self.rule.top_k == 1 and renormalize is None:
            raise ValueError(_CANNOT_LEARN)
        self.return_logits = return_logits
        self.stats = stats
        self.index_dtype = index_dtype
        self.batch_invariant = batch_invariant
        self.backend = backend
        self.balancing = balancing
        self.balance_coeff = check_not_negative("balance_coeff", balance_coeff)
        self.balance_group = balance_group
        self.sequence_balance_coeff = check_not_negative("sequence_balance_coeff", sequence_balance_coeff)
        self.z_coeff = check_not_negative("z_coeff", z_coeff)
        self.capacity_factor = capacity_factor
        self.drop_by = drop_by
        self.jitter = check_not_negative("jitter", jitter, below=1)
        self.sinkhorn_iterations = check_integer("sinkhorn_iterations", sinkhorn_iterations, 0)
        if track_load is None:
            self.track_load = bool(selection_bias or stats or balance_coeff or sequence_balance_coeff)
        self.reset_parameters()

    @classmethod
    def from_preset(cls, name: str, **options: Any) -> "TopKGate":
        """A new gate with the shape and rule of one of `PRESETS`. `options` add to them or override them."""
        check_choice("name", name, tuple(PRESETS))
        settings = dataclasses.asdict(PRESETS[name])
        settings |= settings.pop("rule")
        settings["num_experts"] = settings.pop("experts")
        if settings["renormalize"]:
            del settings["renormalize"]  # It is the default, and `top_k=1` needs the caller's own choice.
        return cls(**(settings | options))

    @classmethod
    def from_linear(cls, linear: nn.Linear, top_k: int, **options: Any) -> "TopKGate":
        """A gate on the very parameters of `linear`, so an optimizer that holds them goes on working."""
        check_type("linear", linear, nn.Linear, "a torch.nn.Linear")
        if (dtype := options.get("dtype")) not in (None, linear.weight.dtype):
            raise ValueError(f"dtype={dtype}, but the gate shares {linear.weight.dtype} parameters: cast linear first")
        gate = cls(linear.in_features, linear.out_features, top_k, linear.bias is not None, device="meta", **options)
        gate.to_empty(device=linear.weight.device)
        gate.weight, gate.bias = linear.weight, linear.bias
        if gate.selection_bias is not None:
            gate.selection_bias.zero_()
        return gate.train(linear.training)

    @property
    def balance_group(self) -> "dist.ProcessGroup | None":
        return None if self._balance_group is None else self._balance_group.group

    @balance_group.setter
    def balance_group(self, group: "dist.ProcessGroup | None") -> None:
        check_group("balance_group", group)
        self._balance_group = None if group is None else _SharedGroup(group)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def forward(
        self, x: Tensor, mask: Tensor | None = None, indices: Tensor | None = None, *, documents: Tensor | None = None
    ) -> Routing:
        """Routes `[..., hidden]` tokens. `mask` is true for real ones, and `indices` replays given experts.

        `documents` divides packed rows for the per-sequence loss, as in `sequence_balance_loss`.
        """
        if indices is None and self._replayer is not None:
            indices = self.replayed(x, choose=lambda: self._route(x, mask, None, logits=False, stats=False).indices)
        if self.training:
            routing = self._route_in_training(x, mask, indices, documents)
        else:
            routing = self._route(x, mask, indices, self.return_logits, self.stats)
        if self.capacity_factor is not None:
            routing = limit_capacity(routing, self.capacity_factor, self.drop_by)
        return self.observe(routing)

    def experts_per_token(self) -> int:
        return self.rule.top_k

    def _route(
        self, x: Tensor, mask: Tensor | None, indices: Tensor | None, logits: bool, stats: bool, histogram: bool = False
    ) -> Routing:
        weight, bias = module_attribute(self, "weight"), module_attribute(self, "bias")
        if weight is None:  # It would make `route_by_rule` take the tokens for logits.
            raise ValueError("the gate's weight is None, but must be a tensor")
        options = RouterOptions(
            logits, stats, self.index_dtype, self.batch_invariant, self.backend, histogram=histogram
        )
        selection_bias = module_attribute(self, "selection_bias")
        return route_by_rule(x, weight, bias, self.rule, selection_bias, mask, indices, options=options)

    def _route_in_training(
        self, x: Tensor, mask: Tensor | None, indices: Tensor | None, documents: Tensor | None
    ) -> Routing:
        if self.jitter:
            check_tensor("x", x)
            check_kind("x", x, FLOATS, x.device)
            # Noise around 0: around 1, bfloat16 has only a handful of values to offer.
            x = torch.addcmul(x, x, torch.empty_like(x).uniform_(-self.jitter, self.jitter))
        if self.sinkhorn_iterations and indices is None:
            with torch.no_grad():
                free = self._route(x, mask, None, logits=True, stats=False)
                assert free.logits is not None
                real = None if free.kept is None else free.kept[..., 0]
                indices = sinkhorn_choice(free.logits, self.rule.top_k, self.sinkhorn_iterations, real)
        if not may_train():
            return self._route(x, mask, indices, self.return_logits, self.stats)

        # Branches, because the Dynamo of torch 2.16 cannot pass on a comparison of dynamic floats as a flag.
        logits = True if self.sequence_balance_coeff else self.return_logits
        stats = True if self.balance_coeff or self.z_coeff else self.stats
        routing = self._route(x, mask, indices, logits, stats, self.counts_margins)
        if not any(self.loss_coeffs):
            return routing
        fields: dict[str, Any] = {"weights": self._attach_losses(routing.weights, routing, self.rule.score, documents)}
        if self.balance_coeff:
            fields["balance"] = for_logging(routing.balance) if self.stats else None
            mark_as_used(routing.shares)
        if self.sequence_balance_coeff:
            mark_as_used(routing.logits)
        if self.z_coeff:
            fields["z"] = for_logging(routing.z) if self.stats else None
        return routing.replace(**fields)

    def _balance_loss(self, routing: Routing) -> Tensor:
        shared = self._balance_group
        return routing.balance_loss() if shared is None else global_balance_loss(routing, shared.group)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _EXCLUSIVE:
            settings: dict[str, Any] = {each: getattr(self, each, None) for each in _EXCLUSIVE}
            settings[name] = self._setting_checks[name](name, value) if name in self._setting_checks else value
            _check_together(**settings)
        super().__setattr__(name, value)

    def _float32_bias_name(self) -> str | None:
        return None if self.selection_bias is None else "selection_bias"

    def extra_repr(self) -> str:
        biased = self.selection_bias is not None
        rule = vars(self.rule) | ({"renormalize": None} if self.renormalize and self.top_k > 1 else {})
        return self._describe(TopKGate.__init__, **rule, selection_bias=biased, track_load=None)


def _check_together(
    rule: Rule,
    selection_bias: Any,
    balancing: str,
    sinkhorn_iterations: int,
    batch_invariant: bool,
    capacity_factor: float | None,
) -> None:
    if balancing == "quantile":
        if selection_bias is None:
            raise ValueError('balancing="quantile" moves the selection bias, so it needs selection_bias=True')
        check_quantile_rule(rule)
    if sinkhorn_iterations and (rule.grouped or selection_bias is not None):
        raise ValueError("sinkhorn_iterations chooses experts by itself: it takes no groups and no selection_bias")
    if batch_invariant and (capacity_factor is not None or sinkhorn_iterations):
        raise ValueError("batch_invariant=True rules out capacity_factor and sinkhorn_iterations")


@dataclasses.dataclass(frozen=True)
class _SharedGroup:
    """A process group cannot be copied, so copies of a gate share theirs."""

    group: "dist.ProcessGroup"

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedGroup":
        return self
