"""The state of experts that are spread over ranks: sharding, initialisation, checkpoints and adapters."""

import copy
import importlib.util
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel_cases import (
    EVERY_OPTION,
    EXPERTS,
    HIDDEN,
    TOKENS,
    Scales,
    assert_close,
    assert_like_one_process,
    gradients,
    make_layer,
    own_part,
    step,
    tokens,
    whole,
)
from ranks import on_ranks, only
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from moe_gate import MoE, TopKGate, grouped_linear, quantize_experts
from moe_gate.nn.parallel import dtensors as sharded


def whole_state(module):
    return {name: whole(each) for name, each in module.state_dict().items()}


@on_ranks
def test_a_rank_holds_its_share_of_one_process_weights(world):
    for options in EVERY_OPTION, {"experts": Scales}:
        layer = make_layer(world, dist.group.WORLD, **options)
        stacked = [each for each in layer.experts.state_dict().values() if each.ndim]
        assert {len(each.to_local()) for each in stacked} == {EXPERTS // world.size}
        torch.testing.assert_close(whole_state(layer), whole_state(make_layer(world, **options)), rtol=0, atol=0)


@pytest.mark.parametrize("options", [EVERY_OPTION, {"experts": Scales}], ids=["ours", "own"])
@pytest.mark.parametrize("fsdp", [None, 0, 1], ids=["alone", "fsdp by expert", "fsdp by row"])
@on_ranks
def test_a_layer_from_the_meta_device_draws_one_process_weights(world, options, fsdp):
    mesh = world.mesh(world.size // 2, 2)
    layer = make_layer(world, dist.group.WORLD if fsdp is None else mesh["ep"], device="meta", **options)
    if fsdp is not None:
        fully_shard(layer.experts, mesh=mesh["dp"], shard_placement_fn=lambda _: Shard(fsdp))
        fully_shard(layer, mesh=world.mesh())
    alone = make_layer(world, device="meta", **options)
    with mock.patch.object(sharded, "_MOST_DRAWN", 3 * 16 * HIDDEN):  # Runs of experts that straddle the ranks.
        for each in layer, alone:
            torch.manual_seed(1)
            each.to_empty(device=world.device).reset_parameters()
    torch.testing.assert_close(whole_state(layer), whole_state(alone), rtol=0, atol=0)
    assert len(next(alone.experts.parameters()).unique(dim=0)) == EXPERTS
    assert_like_one_process(world, layer, alone)


@only("gloo2")
@on_ranks
def test_a_group_with_nccl_makes_a_mesh_of_gpus_unless_the_layer_can_stay_on_the_cpu(world):
    for backends, device, expected in [
        ("cuda:nccl", "meta", "cuda"),
        ("cpu:gloo,cuda:nccl", "meta", "cuda"),
        ("cuda:nccl", "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", "meta", "cpu"),
    ]:
        mesh = world.mesh()
        with (
            mock.patch.object(dist, "get_backend_config", return_value=backends),
            mock.patch.object(dist.DeviceMesh, "from_group", return_value=mesh) as from_group,
        ):
            make_layer(world, dist.group.WORLD, device=device)
        assert from_group.call_args.args[1] == expected, (backends, device)


class Counting(Scales):
    def __init__(self):
        super().__init__()
        self.register_buffer("in_place", torch.zeros(EXPERTS))
        self.register_buffer("assigned", torch.zeros(EXPERTS))
        self.twin = nn.Module()
        self.twin.weight = self.weight

    def forward(self, rows, offsets):
        counts = offsets.diff(prepend=offsets.new_zeros(1))
        self.in_place += counts
        self.assigned = self.assigned + counts
        return super().forward(rows, offsets) + self.twin.weight[:, 0].repeat_interleave(counts)[:, None]


@on_ranks
def test_experts_may_update_their_buffers_and_tie_their_parameters(world):
    layer, alone = make_layer(world, world.mesh(), experts=Counting), make_layer(world, experts=Counting)
    for _ in range(2):
        assert_like_one_process(world, layer.requires_grad_(), alone)
    torch.testing.assert_close(whole_state(layer), whole_state(alone))
    assert alone.experts.assigned.sum() == 2 * 2 * TOKENS and layer.experts.twin.weight is layer.experts.weight


class Sharing(Scales):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(HIDDEN))
        self.slope = torch.randn(1, HIDDEN)

    def forward(self, rows, offsets):
        return super().forward(rows * self.slope.to(rows) + self.shift, offsets)


@only("gloo2")
@on_ranks
def test_a_tensor_that_cannot_be_per_expert_stays_whole(world):
    layer = make_layer(world, world.mesh(), experts=Sharing)
    assert_like_one_process(world, layer, make_layer(world, experts=Sharing))
    assert type(layer.experts.shift) is torch.Tensor


@only("gloo2")
@on_ranks
def test_the_whole_buffers_that_the_first_release_stored_are_sharded(world):
    stored, loaded = (make_layer(world, world.mesh(), experts=Scales, seed=seed) for seed in (0, 1))
    stored.experts.factor = whole(stored.experts.factor)
    loaded.experts.factor.zero_()
    loaded.load_state_dict(stored.state_dict())
    for layer in loaded, pickle.loads(pickle.dumps(stored)):
        assert_like_one_process(world, layer, make_layer(world, experts=Scales))


@only("gloo2", "gloo4")
@on_ranks
def test_state_that_cannot_be_sharded_is_refused(world):
    def with_state(add):
        add(experts := Scales())
        return make_layer(world, world.mesh(), experts=lambda: experts)

    with pytest.raises(ValueError, match="must divide the 3 experts"):
        MoE(TopKGate(HIDDEN, 3, 2), 8, expert_group=world.mesh())
    with pytest.raises(ValueError, match=r"experts.weight has shape \[8, 64\]"):
        MoE(TopKGate(HIDDEN, 4, 2), experts=Scales(), expert_group=world.mesh())
    with pytest.raises(ValueError, match=r"experts.table is a buffer of shape \[2, 8\].* one buffer of \[8, n"):
        with_state(lambda experts: experts.register_buffer("table", torch.ones(2, EXPERTS)))
    with pytest.raises(ValueError, match="experts.table is a plain attribute"):
        with_state(lambda experts: setattr(experts, "table", torch.ones(EXPERTS)))
    with pytest.raises(ValueError, match="experts.table is a list of 8 tensors"):
        with_state(lambda experts: setattr(experts, "table", list(torch.ones(EXPERTS, 3))))
    norms = nn.ModuleList(nn.BatchNorm1d(3, affine=False) for _ in range(EXPERTS))
    with pytest.raises(ValueError, match="experts.norms is a list of 8 modules"):
        with_state(lambda experts: experts.add_module("norms", norms))
    with pytest.raises(ValueError, match="experts.factor is a buffer .* also the hidden size"):
        MoE(TopKGate(EXPERTS, EXPERTS, 2), experts=Scales(), expert_group=world.mesh())
    with pytest.raises(ValueError, match="2 dimensions"):
        make_layer(world, world.mesh(world.size // 2, 2))

    layer = make_layer(world, world.mesh())
    layer.experts.to("meta")
    with pytest.raises(ValueError, match="is on meta, but expert_group is a mesh of cpu"):
        layer(tokens(world))

    layer = make_layer(world, world.mesh(), experts=Scales)
    with pytest.raises(ValueError, match="already sharded"):
        MoE(layer.gate, experts=layer.experts, expert_group=world.mesh())
    layer.load_state_dict(make_layer(world, experts=Scales).state_dict(), assign=True)
    with pytest.raises(ValueError, match="experts.weight is not sharded"):
        layer(tokens(world))

    mesh = world.mesh(world.size // 2, 2)
    layer = make_layer(world, mesh["ep"], experts=lambda: nn.Sequential(Scales()))
    fully_shard(layer.experts[0], mesh=mesh["dp"])
    with pytest.raises(ValueError, match="not a part of it"):
        layer(tokens(world))


@on_ranks
def test_a_copy_or_a_pickle_of_a_used_layer_has_experts_of_its_own(world):
    layer = make_layer(world, world.mesh())
    layer(tokens(world))
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    nn.init.zeros_(layer.experts.down_proj)
    for each in copies:
        assert_like_one_process(world, each, make_layer(world))


def trained_state(world, layer):
    optimizer = torch.optim.SGD([{"params": [each]} for each in layer.parameters()], lr=1e-3, momentum=0.9)
    step(layer, tokens(world))  # All ranks see all tokens, so the mean of their losses is one process's loss.
    optimizer.step()
    moments = {name: optimizer.state[each]["momentum_buffer"] for name, each in layer.named_parameters()}
    return layer.state_dict() | {f"{name} moment": each for name, each in moments.items()}


@pytest.mark.parametrize("options", [{}, {"experts": Scales}], ids=["ours", "own"])
@on_ranks
def test_a_checkpoint_loads_on_another_number_of_ranks(world, options, tmp_path):
    folder = tmp_path / "checkpoint"
    dcp.save(trained_state(world, make_layer(world, world.mesh(), **options)), checkpoint_id=folder)
    expected = trained_state(world, make_layer(world, **options))
    for group in None, world.mesh(2, world.size // 2)["ep"]:
        loaded = trained_state(world, make_layer(world, group, seed=1, **options))
        dcp.load(loaded, checkpoint_id=folder)
        assert_close(map(whole, loaded.values()), expected.values())


class Nested(nn.Module):
    """Experts whose weights lie in a child, which they do not call if they have no rows."""

    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(EXPERTS, HIDDEN, HIDDEN) / 8)

        def forward(self, rows, offsets):
            return grouped_linear(rows, offsets, self.weight)

    def __init__(self):
        super().__init__()
        self.inner = self.Inner()

    def forward(self, rows, offsets):
        return self.inner(rows, offsets) if len(rows) else rows.new_zeros(rows.shape)


@only("gloo2", "nccl2")
@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs peft")
@on_ranks
def test_lora_on_the_experts_trains_as_in_one_process(world):
    import peft

    def adapted(group, targets, **options):
        config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=[], target_parameters=targets)
        layer = make_layer(world, group, **options)
        layer(tokens(world))
        return peft.get_peft_model(layer, config)

    def assert_same_step(layer, alone, **arguments):
        names = [name for name, _ in layer.named_parameters()]
        assert_like_one_process(world, layer, alone, rounded=world.device == "cuda", **arguments)
        assert sorted(names) == sorted(name for name, _ in layer.named_parameters())

    down, both = ["experts.down_proj"], ["experts.gate_up_proj", "experts.down_proj"]
    assert_same_step(adapted(world.mesh(), down), adapted(None, down))
    to_first_rank = torch.tensor([[0, 1]] * TOKENS, device=world.device)
    assert_same_step(layer := adapted(world.mesh(), both), alone := adapted(None, both), indices=to_first_rank)
    torch.testing.assert_close(peft.get_peft_model_state_dict(layer), peft.get_peft_model_state_dict(alone))
    with layer.disable_adapter():
        assert_close([layer(tokens(world))], [make_layer(world)(tokens(world))])

    assert_same_step(*(adapted(group, both).requires_grad_() for group in (world.mesh(), None)))

    layer, alone = (adapted(group, both, sum_expert_gradients=True) for group in (world.mesh(), None))
    step(layer, tokens(world)[own_part(world)])
    step(alone, tokens(world))
    assert_close(gradients(layer), gradients(alone), rounded=world.device == "cuda")

    own = [adapted(group, ["experts.inner.weight"], experts=Nested) for group in (world.mesh(), None)]
    assert_same_step(*own, indices=to_first_rank)

    def quantised(group):
        layer = make_layer(world, group, bias=True, intermediate_size=32)
        quantize_experts(layer, "mxfp4")
        return peft.get_peft_model(layer, peft.LoraConfig(r=2, init_lora_weights=False, target_parameters=both))

    assert_same_step(quantised(world.mesh()), quantised(None))
    for model in quantised(world.mesh()), adapted(world.mesh(), both), own[0]:
        with pytest.raises(ValueError, match="cannot be merged into sharded experts"):
            model.merge_and_unload()

    with pytest.raises(ValueError, match="unlike down_proj_bias"):
        adapted(world.mesh(), ["experts.down_proj_bias"], bias=True)(tokens(world))

    for mesh in world.mesh(world.size // 2, 2), world.mesh(world.size, 1):
        layer = adapted(mesh["ep"], both)
        fully_shard(layer.experts, mesh=mesh["dp"])
        assert_same_step(layer, adapted(None, both))
    for part in "base_model.model", "base_model.model.experts.base_layer.base_layer":  # Without `expert_group`.
        layer = adapted(None, both)
        fully_shard(layer.get_submodule(part), mesh=world.mesh())
        assert_same_step(layer, adapted(None, both))
