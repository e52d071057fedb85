"""Reads a `Rule` from one of vLLM's routers, and routes in its place."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from moe_gate import jit
from moe_gate.cuda import router as kernels
from moe_gate.cuda.router.support import rule_obstacle
from moe_gate.interop.bypass import may_bypass
from moe_gate.ops.router.verbs import route_by_rule
from moe_gate.options import RouterOptions
from moe_gate.rule import Rule
from moe_gate.vllm import Unsupported

_INT32_IDS = RouterOptions(index_dtype=torch.int32)
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_EXTRAS = {
    "_hash_indices_table": "it looks experts up by token id",
    "bias_vl": "it has another bias for image tokens",
}


class Router:
    """Stands in for a router's `_compute_routing`. vLLM captures the ids and applies EPLB's map after that method."""

    def __init__(self, runner: Any, arch: str) -> None:
        moe, stock = runner.moe_config, runner.router
        if runner.shared_expert_gate is not None or runner.expert_map_manager.num_fused_shared_experts:
            raise Unsupported("it adds slots for fused shared experts")
        self.stock = stock
        gate = runner.gate if _is_plain_linear(runner.gate, moe) else None
        self.gate: Any = gate
        rounds = gate is not None and (getattr(gate, "out_dtype", None) or gate.weight.dtype) != torch.float32
        self.rule = _read_rule(stock, moe.num_logical_experts, rounds)

        device, has_bias = torch.device(moe.device), self._selection_bias() is not None
        call = kernels.Call(self.rule, torch.float32, None, self.rule.experts, device, selection_bias=has_bias)
        if gate is not None:
            call = call._replace(
                x_dtype=moe.in_dtype, weight_dtype=gate.weight.dtype, width=moe.hidden_dim, bias=gate.bias is not None
            )
        if reason := rule_obstacle(call):
            raise Unsupported(reason)
        self.builds = kernels.builds(call, arch)
        if reason := jit.obstacle(self.builds):
            raise Unsupported(reason)

    def __call__(
        self,
        hidden_states: Tensor,
        router_logits: Tensor | None,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Without logits, it runs the gate too. vLLM converts the ids to `indices_type` afterwards."""
        if router_logits is None:
            # The weight is a tensor subclass of vLLM's, which would take the slow path through an operator.
            x, weight, bias = hidden_states, self.gate.weight.data, self.gate.bias
        else:
            x, weight, bias = router_logits, None, None
        with kernels.share_workspaces():  # vLLM captures thousands of graphs, and replays one at a time.
            routing = route_by_rule(x, weight, bias, self.rule, self._selection_bias(), options=_INT32_IDS)
        return routing.weights, routing.indices

    def _selection_bias(self) -> Tensor | None:
        return getattr(self.stock, "e_score_correction_bias", None)


def _is_plain_linear(gate: Any, moe: Any) -> bool:
    """Whether the logits are `x @ weight.T + bias`, either in float32 or rounded to the tokens' dtype."""
    return (
        gate is not None
        and (may_bypass(gate, ReplicatedLinear) or may_bypass(gate, GateLinear))
        and type(gate.quant_method) is UnquantizedLinearMethod
        and not gate.skip_bias_add
        and gate.weight.shape == (moe.num_logical_experts, moe.hidden_dim)
        and {gate.weight.dtype, getattr(gate, "out_dtype", None)} <= {moe.in_dtype, torch.float32, None}
    )


def _read_rule(stock: Any, experts: int, round_logits: bool) -> Rule:
    if type(stock) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        raise Unsupported(f"it is a {type(stock).__name__}")
    for name, reason in _EXTRAS.items():
        if getattr(stock, name, None) is not None:
            raise Unsupported(reason)
    groups = {}
    if type(stock) is GroupedTopKRouter:
        if stock.num_expert_group >= experts:
            raise Unsupported("its groups have one expert each, and vLLM then ignores them")
        group_top = 1 if stock.e_score_correction_bias is None else 2
        groups = {"num_groups": stock.num_expert_group, "top_groups": stock.topk_group, "group_top": group_top}
    score = _SCORES.get(stock.scoring_func, stock.scoring_func)
    # Where the runner applies DeepSeek's scale, vLLM has given the router a scale of 1.
    scale = getattr(stock, "routed_scaling_factor", 1.0)
    try:
        return Rule(experts, stock.top_k, score, bool(stock.renormalize), scale, round_logits=round_logits, **groups)
    except ValueError as error:
        raise Unsupported(error) from error
