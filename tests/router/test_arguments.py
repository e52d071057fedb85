"""A wrong argument is a ValueError that names it, its value and what is allowed, before anything runs."""

from math import inf, nan

import pytest
import torch
from backends import on

import moe_gate


def call(device, **changes):
    """`route` on 5 tokens of 16 and 8 experts, but for `changes`. A CPU tensor among them moves to `device`."""
    arguments = {"x": torch.zeros(5, 16), "weight": torch.zeros(8, 16), "top_k": 2} | changes
    movable = {name: value for name, value in arguments.items() if torch.is_tensor(value) and value.is_cpu}
    return moe_gate.route(**arguments | {name: value.to(device) for name, value in movable.items()})


# The changes, and a pattern for the message.
WRONG = [
    ({"top_k": 9}, r"top_k=9 .* 1 to 8"),
    ({"top_k": 0}, r"top_k=0 .* 1 to 8"),
    ({"top_k": 2.0}, r"top_k=2\.0 .* integer"),
    ({"top_k": True}, r"top_k=True .* integer"),
    ({"top_k": 5, "num_groups": 4, "top_groups": 2}, r"top_k=5 .* 1 to 4"),
    ({"num_groups": 3}, r"num_groups=3 .* divide .* 8"),
    ({"num_groups": 0}, r"num_groups=0 .* positive"),
    ({"num_groups": 2, "top_groups": 3}, r"top_groups=3 .* 1 to 2"),
    ({"num_groups": 4, "group_top": 3}, r"group_top=3 .* 1 to 2"),
    ({"score": "relu"}, r"score='relu' .*softmax.*sigmoid.*sqrt_softplus"),
    ({"scale": nan}, r"scale=nan .* finite"),
    ({"softcap": 0.0}, r"softcap=0\.0 .* positive"),
    ({"softcap": inf}, r"softcap=inf .* finite"),
    ({"index_dtype": torch.int16}, r"index_dtype=torch\.int16 .*int64.*int32"),
    ({"backend": "triton"}, r"backend='triton' .*auto.*cutlass.*torch"),
    ({"x": [[0.0] * 16]}, r"x .* list.* tensor"),
    ({"x": torch.zeros(())}, r"x .* dimension.*hidden"),
    ({"x": torch.zeros(5, 16, dtype=torch.int64)}, r"x .* torch\.int64.*bfloat16"),
    ({"weight": None}, r"weight .* NoneType.* tensor"),
    ({"weight": torch.zeros(16, 8)}, r"weight .* \[16, 8\].* \[experts, 16\]"),
    ({"weight": torch.zeros(16)}, r"weight .* \[16\].* \[experts, 16\]"),
    ({"weight": torch.zeros(0, 16)}, r"experts=0 .* positive"),
    ({"weight": torch.zeros(8, 16, device="meta")}, r"weight .* meta.* (cpu|cuda)"),
    ({"bias": True}, r"bias .* bool.* tensor"),
    ({"bias": torch.zeros(7)}, r"bias .* \[7\].* \[8\]"),
    ({"bias": torch.zeros(8, device="meta")}, r"bias .* meta.* (cpu|cuda)"),
    ({"selection_bias": torch.zeros(1, 8)}, r"selection_bias .* \[1, 8\].* \[8\]"),
    ({"selection_bias": torch.zeros(8, dtype=torch.int32)}, r"selection_bias .* torch\.int32.*float32"),
    ({"selection_bias": torch.zeros(8, device="meta")}, r"selection_bias .* meta.* (cpu|cuda)"),
    ({"mask": [True] * 5}, r"mask .* list.* tensor"),
    ({"mask": torch.ones(4, dtype=torch.bool)}, r"mask .* \[4\].* \[5\]"),
    ({"mask": torch.ones(5)}, r"mask .* torch\.float32.*torch\.bool"),
    ({"mask": torch.ones(5, dtype=torch.bool, device="meta")}, r"mask .* meta.* (cpu|cuda)"),
    ({"indices": torch.zeros(5, 3, dtype=torch.int64)}, r"indices .* \[5, 3\].* \[5, 2\]"),
    ({"indices": torch.zeros(5, 2)}, r"indices .* torch\.float32.*int64"),
    ({"indices": torch.zeros(5, 2, dtype=torch.int64, device="meta")}, r"indices .* meta.* (cpu|cuda)"),
]


@on("torch", "cutlass")
@pytest.mark.parametrize(("changes", "message"), WRONG, ids=[f"{'+'.join(changes)}-" for changes, _ in WRONG])
def test_route_refuses(backend, changes, message):
    keywords = {"backend": backend.name} | changes
    if backend.name == "cutlass":  # So that a check which comes after the build finds a listed variant.
        keywords = {"x": torch.zeros(5, 16).bfloat16(), "weight": torch.zeros(8, 16).bfloat16()} | keywords
    with pytest.raises(ValueError, match=message):
        call(backend.device, **keywords)


def test_an_earlier_valid_call_does_not_excuse_a_wrong_one():
    call("cpu", top_k=1, mask=torch.ones(5, dtype=torch.bool))
    with pytest.raises(ValueError, match="top_k=True"):
        call("cpu", top_k=True)
    with pytest.raises(ValueError, match="mask"):
        call("cpu", top_k=1, mask=torch.ones(6, dtype=torch.bool))


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (None, r"logits .* NoneType.* tensor"),
        (torch.zeros(5, 1), r"top_k=2 .* 1 to 1"),
        (torch.zeros(5, 0), r"logits .* empty.*experts"),
        (torch.zeros(5, 8, dtype=torch.int32), r"logits .* torch\.int32.*float32"),
    ],
)
def test_select_refuses(logits, message):
    with pytest.raises(ValueError, match=message):
        moe_gate.select(logits, 2)


@pytest.mark.parametrize("wrong", [-1, 8, 2**32])
def test_a_replayed_id_out_of_range_is_refused_unless_masked(wrong):
    indices = torch.tensor([[0, 1]] * 4 + [[3, wrong]])
    with pytest.raises(ValueError, match=rf"indices .*{wrong}.* 0 to 7"):
        call("cpu", indices=indices, index_dtype=torch.int32)
    assert call("cpu", indices=indices, mask=torch.arange(5) < 4).indices[4].tolist() == [0, 1]


def test_the_kernels_refuse_a_cpu_tensor():
    with pytest.raises(ValueError, match=r"backend='cutlass'.*cpu"):
        call("cpu", backend="cutlass")


@pytest.mark.parametrize("loss", ["balance_loss", "z_loss"])
def test_a_loss_needs_stats(loss):
    with pytest.raises(ValueError, match=rf"{loss}\(\) .* stats=True"):
        getattr(call("cpu"), loss)()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "top_k", "dtype", "groups"),
    [(4097, 2, torch.float32, 1), (64, 33, torch.float32, 1), (132, 2, torch.float32, 33), (8, 2, torch.float64, 1)],
    ids=["experts", "top_k", "groups", "float64"],
)
def test_past_their_limits_the_kernels_refuse_and_auto_falls_back(experts, top_k, dtype, groups):
    logits = torch.zeros(3, experts, dtype=dtype, device="cuda")
    with pytest.raises(ValueError, match="backend='cutlass'"):
        moe_gate.select(logits, top_k, num_groups=groups, backend="cutlass")
    with pytest.warns(UserWarning, match="plain PyTorch") as warned:
        routings = [moe_gate.select(logits, top_k, num_groups=groups, stats=stats) for stats in (False, True)]
    assert sum("plain PyTorch" in str(warning.message) for warning in warned) == 1
    assert all(routing.indices.tolist() == [list(range(top_k))] * 3 for routing in routings)
