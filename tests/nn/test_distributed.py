"""Two gloo ranks over loopback against one process. The ranks start once, run every scenario and save the results."""

import copy
import os
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gate_models import CHECKPOINTS, COEFFS, Model, assert_same, tokens

import moe_gate

RANKS = 2
SPLITS = [(20, 20), (3, 37), (0, 40)]
ODD_BIAS = 0.5 + torch.arange(256) * 2.0**-20  # Lost in any 16-bit type.

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(model, runner, rank=None):
    """Two steps of two micro-batches. A rank takes its half of each."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loads = []
    for seeds in (0, 1), (2, 3):
        for seed in seeds:
            x = tokens(4, 9, seed=seed)
            loss = runner(x if rank is None else x.chunk(RANKS)[rank]).square().mean()
            (moe_gate.add_auxiliary_losses(model, loss) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        loads.append(list(moe_gate.update_selection_bias(model, 0.01).values()))
    return {"loads": loads, "state": [whole(value) for value in model.state_dict().values()]}


def shard(model, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh, **options)
    return model


def global_loss(x, group=None, compiled=False):
    gate = Model(["deepseek-v3"], stats=True).gates[0]

    def loss_of(x):
        return moe_gate.global_balance_loss(gate(x), group)

    loss = (torch.compile(loss_of, backend="aot_eager", fullgraph=True) if compiled else loss_of)(x)
    return [loss.detach(), *torch.autograd.grad(loss, gate.weight)]


def mixed_precision(rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    with torch.device("meta"):
        model = Model(["deepseek-v3"], **COEFFS)
    shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)).to_empty(device="cpu")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter.to_local().detach(), std=0.1)
    gate = model.gates[0]
    gate.selection_bias.copy_(ODD_BIAS)
    moe_gate.add_auxiliary_losses(model, model(tokens(1, 301, seed=rank)).square().mean()).backward()
    before = gate.selection_bias.clone()
    (load,) = moe_gate.update_selection_bias(model, 2.0**-10).values()
    return before, load, gate.selection_bias


def collectives_of_an_update(rank, group):
    model = Model(["deepseek-v3", "kimi-k2"])
    model(tokens(5 + rank))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        loads = moe_gate.update_selection_bias(model, 0.1, group)
    return all_reduce.call_count, [load.sum().item() for load in loads.values()]


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=3))
    alone = [dist.new_group([member]) for member in range(RANKS)][rank]
    results = {}
    for kind in CHECKPOINTS:
        model = copy.deepcopy(Model(checkpointing=kind, balance_group=dist.group.WORLD, **COEFFS))
        twin = copy.deepcopy(model)
        results["ddp", kind] = train(model, torch.nn.parallel.DistributedDataParallel(model), rank)
        results["fsdp", kind] = train(twin, shard(twin), rank)
    for split in SPLITS:
        results[split] = global_loss(tokens(40).split(split)[rank])
    results["compiled"] = global_loss(tokens(40).split(SPLITS[1])[rank], dist.group.WORLD, compiled=True)
    results["alone"] = global_loss(tokens(40, seed=rank), alone)
    results["mixed precision"] = mixed_precision(rank)
    results["collectives"] = [collectives_of_an_update(rank, group) for group in (None, alone)]
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("checkpointing", CHECKPOINTS)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_ranks_train_like_one_process(ranks, wrapper, checkpointing):
    model = Model(**COEFFS)
    wanted = train(model, model)
    for results in ranks:
        torch.testing.assert_close(results[wrapper, checkpointing], wanted)


@pytest.mark.parametrize("case", [*SPLITS, "compiled"], ids=str)
def test_the_global_balance_loss_averages_to_that_of_one_process(ranks, case):
    gate = Model(["deepseek-v3"], stats=True).gates[0]
    loss = gate(tokens(40)).balance_loss()
    mean = [(a + b) / 2 for a, b in zip(ranks[0][case], ranks[1][case], strict=True)]
    assert_same(mean, [loss.detach(), *torch.autograd.grad(loss, gate.weight)])


def test_the_global_balance_loss_stays_within_its_group(ranks):
    for rank, results in enumerate(ranks):
        assert_same(results["alone"], global_loss(tokens(40, seed=rank)))


def test_fsdp_mixed_precision_spares_the_selection_bias_and_the_load(ranks):
    for results in ranks:
        before, load, after = results["mixed precision"]
        torch.testing.assert_close(before, ODD_BIAS, rtol=0, atol=0)
        assert load.dtype == torch.int64 and load.sum() == 2 * 301 * 8
        torch.testing.assert_close(
            after, ODD_BIAS + (load.double().mean() - load).sign().float() / 1024, rtol=0, atol=0
        )


def test_one_all_reduce_over_the_given_group_serves_all_gates(ranks):
    for rank, results in enumerate(ranks):
        assert results["collectives"] == [(1, [11 * 8] * 2), (1, [(5 + rank) * 8] * 2)]
