"""Our subclass of vLLM's `MoERunner`, which is the only object that has a layer's gate, router and experts."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ModelRegistry, envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moe_gate import jit
from moe_gate.cuda.card import card_obstacle, device_arch
from moe_gate.vllm import Unsupported, logger
from moe_gate.vllm.experts import ExpertsMethod
from moe_gate.vllm.router import Router

_HOOKS = {
    (MoERunner, "_forward_impl"): "self hidden_states router_logits shared_experts_input input_ids",
    (BaseRouter, "_compute_routing"): "self hidden_states router_logits indices_type input_ids",
    (ExpertsMethod.__base__, "apply"): "self layer x topk_weights topk_ids shared_experts shared_experts_input",
}
"""The methods that we override, and their parameters."""

_PLAIN_PACKAGES = "deepseek_v32", "deepseek_v4", "qwen3_5"
"""Models under `vllm.models` have kernels of their own. These few never reach into their `MoERunner`."""

_LOADERS_FROM_PEERS = "ipc_cache", "model_share", "modelexpress"
"""They copy weights that another engine may have reordered for its kernels."""


class Runner(MoERunner):
    """The layer is one opaque operator to `torch.compile`, so all that we change lies inside that operator."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fuses_gate = False
        layer = self.routed_experts
        try:
            _check_engine(self.moe_config)
            self._arch = card_arch(next(layer.parameters()).device)
            method = ExpertsMethod(layer, self._arch, self._finish)
        except Unsupported as reason:
            logger.warning("moe_gate leaves %s stock: %s", self.layer_name, reason)
            return
        method.take_over(layer)
        jit.build_in_background(self._builds(self._plan_router()))  # They compile while the weights load.

    def _finish(self) -> None:
        """Runs once the weights have loaded. Only then is the model sure to have finished setting up its gate."""
        router = self._plan_router()
        _build(self._builds(router))
        if isinstance(router, Router):
            self.router._compute_routing = router
            self._fuses_gate = router.gate is not None
            self._quant_method.may_get_padding = False
            parts = "the gate, the router" if self._fuses_gate else "the router"
            _log_once(f"moe_gate runs {parts} and the experts, in {self._quant_method.format_name}")
        else:
            logger.warning("moe_gate runs the experts of %s, and leaves its router stock: %s", self.layer_name, router)

    def _plan_router(self) -> Router | Unsupported:
        try:
            return Router(self, self._arch)
        except Unsupported as reason:
            return reason

    def _builds(self, router: Router | Unsupported) -> tuple[jit.Build, ...]:
        return *(router.builds if isinstance(router, Router) else ()), *self._quant_method.builds

    def _forward_impl(self, hidden_states: Tensor, router_logits: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if not self._fuses_gate:
            return super()._forward_impl(hidden_states, router_logits, *args, **kwargs)
        # A runner without a gate passes its logits on to the router, and ours takes None to mean that it has the gate.
        # The gate is hidden for this call alone, since loaders and models find it by this name.
        self.__dict__["gate"] = None
        try:
            return super()._forward_impl(hidden_states, None, *args, **kwargs)
        finally:
            del self.__dict__["gate"]


def install() -> None:
    for (owner, name), parameters in _HOOKS.items():
        if not hasattr(owner, name) or list(inspect.signature(getattr(owner, name)).parameters) != parameters.split():
            raise Unsupported(f"its {owner.__name__}.{name} is not the method that the plug-in knows")
    if (other := op_registry_oot.get("MoERunner")) is None:
        MoERunner.register_oot(Runner)
        nn.modules.module.register_module_module_registration_hook(_report_other_runner)
    elif other is not Runner:
        raise Unsupported(f"{other.__module__} has replaced MoERunner already")


def card_arch(device: torch.device) -> str:
    if reason := card_obstacle(device):
        raise Unsupported(reason)
    return device_arch(device)


def _check_engine(moe: Any) -> None:
    config = get_current_vllm_config()
    parallel, offload = config.parallel_config, config.offload_config
    features = {
        "data parallelism": moe.dp_size > 1 or parallel.enable_elastic_ep,
        "sequence or context parallelism": moe.is_sequence_parallel or moe.pcp_size > 1,
        "microbatches": parallel.use_ubatching,
        "LoRA": config.lora_config is not None,
        "offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "loading another engine's weights": config.load_config.load_format in _LOADERS_FROM_PEERS,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    if used := [name for name, is_on in features.items() if is_on]:
        raise Unsupported(f"the plug-in does not support {' or '.join(used)}")
    if moe.moe_backend != "auto":
        raise Unsupported(f"moe_backend asks for {moe.moe_backend!r}")
    if model := config.model_config and ModelRegistry.models.get(config.model_config.architecture):
        module = model.load_model_cls().__module__
        if module.startswith("vllm.models.") and module.split(".")[2] not in _PLAIN_PACKAGES:
            raise Unsupported(f"{module} may read the experts with kernels of its own")


def _report_other_runner(module: nn.Module, name: str, child: Any) -> None:
    """vLLM replaces `MoERunner` itself by ours, and not a model's subclass of it."""
    if name == "routed_experts" and isinstance(module, MoERunner) and type(module) not in (MoERunner, Runner):
        logger.warning("moe_gate leaves %s stock: the model has its own %s", child.layer_name, type(module).__name__)


@functools.cache
def _build(builds: tuple[jit.Build, ...]) -> None:
    jit.build(builds)


@functools.cache
def _log_once(line: str) -> None:
    logger.info(line)
