from contextlib import nullcontext

import pytest
from expert_cases import HOPPER_MARKS, as_on_other_cards
from layers import CPU, GPU


@pytest.fixture(
    params=["torch", pytest.param("fused", marks=HOPPER_MARKS), pytest.param("steps", marks=pytest.mark.gpu)]
)
def place(request, monkeypatch):
    """The reference, Hopper's kernels, and the kernels of other cards."""
    if request.param == "fused":  # Proves that the layer did not run step by step.
        monkeypatch.delattr("moe_gate.ops.experts.verbs.dispatch_rows")
        monkeypatch.delattr("moe_gate.ops.experts.stepwise.run_on_rows")
    with as_on_other_cards() if request.param == "steps" else nullcontext():
        yield {"torch": CPU, "fused": GPU, "steps": GPU._replace(backend="auto")}[request.param]
