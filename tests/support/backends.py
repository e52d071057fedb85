"""The ways to compute a routing, behind one small object."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields

import pytest
import torch
from problems import make_problem, operands_for
from variants import VARIANTS, Variant

import moe_gate
from moe_gate.cuda import card, force_schedule
from moe_gate.rule import Rule

SCHEDULES = ("select", "split", "tiled", "decode", "persistent")
NAMES = ("torch", "torch-cuda", *SCHEDULES)
WIDENED = tuple(f"{name}:float32" for name in SCHEDULES if name != "tiled")
"""The schedules that take a float32 weight, with every weight widened on its way in."""

_LISTED = {variant.key for variant in VARIANTS.values()}
_MARKS = {
    "torch": (),
    "split": (pytest.mark.gpu, pytest.mark.hopper),
    "tiled": (pytest.mark.gpu, pytest.mark.hopper),
    "decode": (pytest.mark.gpu, pytest.mark.hopper),
    "persistent": (pytest.mark.gpu, pytest.mark.fused),
}


def unmet_markers():
    """The markers of tests that cannot run on this card as `MOE_GATE_ARCH` stands, each with the reason."""
    if not torch.cuda.is_available():
        return {"gpu": "needs a CUDA device"}
    device = torch.device("cuda", 0)
    if reason := card.card_obstacle(device):
        return {"gpu": reason}
    arch, unmet = card.device_arch(device), {}
    if arch != card.HOPPER:
        unmet["hopper"] = f"needs a kernel of {card.HOPPER}, and the architecture in use is {arch}"
    if arch not in (card.HOPPER, *card.BLACKWELL):
        unmet["fused"] = f"needs the persistent kernel, and {arch} has none"
    return unmet


def params(names):
    return [pytest.param(name, marks=_MARKS.get(name.partition(":")[0], pytest.mark.gpu)) for name in names]


def on(*names):
    """Narrows the `backend` fixture to `names`. "cutlass" is the kernels with their own choice of schedule."""
    return pytest.mark.parametrize("backend", params(names), indirect=True)


on_gpu = on(*NAMES[1:])
on_select = on("torch", "torch-cuda", "select")  # The verb `select` has no GEMM to schedule.


@dataclass(frozen=True)
class Backend:
    name: str
    widens: bool = False

    @property
    def device(self):
        return torch.device("cpu" if self.name == "torch" else "cuda")

    def tensor(self, values, dtype=torch.float32):
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def problem(self, variant, tokens, **keywords):
        return make_problem(self.device, variant, tokens, **keywords)

    def route(self, x, weight, top_k, bias=None, **options):
        if torch.is_autocast_enabled(self.device.type):
            dtype = torch.get_autocast_dtype(self.device.type)
        else:
            dtype = torch.promote_types(x.dtype, weight.dtype)
        _require_listed(dtype, weight.shape[0], top_k, options)
        weight = weight.float() if self.widens else weight
        return moe_gate.route(x, weight, top_k, bias, backend=self._keyword, **options)

    def select(self, logits, top_k, **options):
        _require_listed(logits.dtype, logits.shape[-1], top_k, options)
        return moe_gate.select(logits, top_k, backend=self._keyword, **options)

    def run(self, problem, **options):
        if problem.weight is None:
            return self.select(problem.x, **problem.options, **options)
        return self.route(problem.x, problem.weight, bias=problem.bias, **problem.options, **options)

    def route_logits(self, logits, top_k, **options):
        """Routes `[tokens, experts]` logits, as bf16, so that they reach this backend's own kernel."""
        logits = self.tensor(logits, torch.bfloat16)
        if self.name == "select":
            return self.select(logits, top_k, **options)
        x, weight, bias = operands_for(logits)
        return self.route(x, weight, top_k, bias, **options)

    @property
    def _keyword(self):
        return "torch" if self.name.startswith("torch") else "cutlass"


@contextmanager
def using(name):
    name, _, widens = name.partition(":")
    with force_schedule(name) if name in SCHEDULES else nullcontext():
        yield Backend(name, bool(widens))


def _require_listed(dtype, experts, top_k, options):
    """Checked on the definition too, so that a missing variant shows before anyone needs a GPU."""
    rule = Rule(experts, top_k, **{field.name: options[field.name] for field in fields(Rule) if field.name in options})
    variant = Variant(rule, dtype, options.get("selection_bias") is not None)
    if variant.key not in _LISTED:
        pytest.fail(f"{variant} would compile a kernel that tests/support/variants.py does not list")
