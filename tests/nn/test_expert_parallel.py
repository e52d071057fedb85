"""Experts spread over two gloo ranks on loopback, against one process. The ranks start once and save their results."""

import copy
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layers import CPU
from torch import nn
from torch.distributed.fsdp import fully_shard

from moe_gate import MoE, SwiGLUExperts, TopKGate
from moe_gate.nn.experts import runs_only

RANKS, EXPERTS, HIDDEN, TOKENS = 2, 6, 16, 40
# The first rank's number of tokens, and what is special.
SCENARIOS = {"even": 20, "uneven": 3, "sends_none": 0, "receives_none": 20, "masked": 17, "own_experts": 11}
SCENARIOS |= {"options": 23, "fully_shard": 20}

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, HIDDEN))

    def forward(self, rows, offsets):
        return rows * self.weight[torch.bucketize(torch.arange(len(rows)), offsets[:-1], right=True)]


def make_layer(scenario="even", group=None, seed=0):
    torch.manual_seed(seed)
    gate = TopKGate(HIDDEN, EXPERTS, 2)
    experts = {"experts": Scales()} if scenario == "own_experts" else {"intermediate_size": 8}
    if scenario == "options":
        experts |= {"activation": "gelu", "bias": True, "weigh_inputs": True, "shared_gate": True}
    return MoE(gate, **experts, shared_intermediate_size=8, expert_group=group)


def step(layer, scenario, share=slice(None)):
    x = CPU.normal(TOKENS, HIDDEN, dtype=torch.float32)[share].requires_grad_()
    mask = (torch.arange(TOKENS) % 3 > 0)[share] if scenario == "masked" else None
    indices = torch.tensor([[0, 2]] * TOKENS)[share] if scenario == "receives_none" else None
    y = layer(x, mask, indices)
    y.square().sum().backward()
    return y.detach(), x.grad


def mean_gradient(parameter):
    if hasattr(parameter, "full_tensor"):
        return parameter.grad.full_tensor()
    dist.all_reduce(parameter.grad)
    return parameter.grad / RANKS


def trained(layer):
    optimizer = torch.optim.Adam(layer.parameters())
    step(layer, "even")  # All ranks see all tokens, so the mean of their losses is one process's loss.
    optimizer.step()
    return optimizer


def state_of(layer, optimizer):
    moments = {name: optimizer.state[parameter]["exp_avg"] for name, parameter in layer.named_parameters()}
    return {"model": layer.state_dict(), "moments": moments}


def refusal(make):
    with pytest.raises(ValueError) as error:
        make()
    return str(error.value)


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120))
    world, mesh, results = dist.group.WORLD, dist.init_device_mesh("cpu", (RANKS,)), {}
    for scenario, first in SCENARIOS.items():
        layer = make_layer(scenario, {"uneven": mesh, "fully_shard": None}.get(scenario, world))
        if scenario == "fully_shard":
            fully_shard(layer.experts, mesh=mesh)
            results["takes the routing"] = runs_only(layer.experts, SwiGLUExperts)
        outputs = step(layer, scenario, slice(first, None) if rank else slice(first))
        results[scenario] = *outputs, [mean_gradient(parameter) for parameter in layer.parameters()]

    layer = copy.deepcopy(make_layer(group=world))
    results["held"] = [len(parameter.to_local()) for parameter in layer.experts.parameters()]
    dcp.save(state_of(layer, trained(layer)), checkpoint_id=folder / "checkpoint")

    with torch.device("meta"):
        empty = make_layer(group=mesh)
    dcp.load({"model": empty.to_empty(device="cpu").state_dict()}, checkpoint_id=folder / "checkpoint")
    results["reloaded"] = step(empty, "even")[0], step(layer, "even")[0]
    results["refusals"] = (
        refusal(lambda: MoE(TopKGate(HIDDEN, 3, 2), 8, expert_group=world)),
        refusal(lambda: MoE(TopKGate(HIDDEN, 4, 2), experts=Scales(), expert_group=world)),
    )
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_outputs_and_gradients_match_one_process(ranks, scenario):
    layer = make_layer(scenario)
    y, d_x = step(layer, scenario)
    ys, d_xs, gradients = zip(*(rank[scenario] for rank in ranks), strict=True)
    torch.testing.assert_close(torch.cat(ys), y)
    torch.testing.assert_close(torch.cat(d_xs), d_x)
    for on_rank in gradients:
        torch.testing.assert_close(on_rank, [parameter.grad / RANKS for parameter in layer.parameters()])


def test_fully_sharded_experts_need_no_sorted_copy(ranks):
    assert all(rank["takes the routing"] for rank in ranks)


def test_a_rank_holds_only_its_share(ranks):
    assert [rank["held"] for rank in ranks] == [[3, 3], [3, 3]]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_of_two_ranks_loads_on_one(folder):
    expected, other = make_layer(), make_layer(seed=1)
    loaded = state_of(other, trained(other))
    dcp.load(loaded, checkpoint_id=folder / "checkpoint")
    torch.testing.assert_close(loaded, state_of(expected, trained(expected)))


def test_a_checkpoint_fills_a_layer_made_on_the_meta_device(ranks):
    for rank in ranks:
        assert torch.equal(*rank["reloaded"])


def test_experts_that_cannot_be_split_are_refused(ranks):
    uneven, misshapen = ranks[0]["refusals"]
    assert "must divide the 3 experts" in uneven
    assert "experts.weight has shape [6, 16]" in misshapen
