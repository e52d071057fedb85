"""Experts spread over ranks, against one process: what travels, and what no rank's data may change."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gate_models import CHECKPOINTS
from hypothesis import given
from hypothesis import strategies as st
from parallel_cases import (
    EVERY_OPTION,
    EXPERTS,
    HIDDEN,
    TOKENS,
    CountExchanges,
    Idle,
    Scales,
    assert_close,
    assert_like_one_process,
    gradients,
    make_layer,
    own_part,
    step,
    tokens,
    unfinished_collectives,
)
from ranks import on_ranks, only
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moe_gate
from moe_gate import ExpertChoiceGate, MoE, Routing
from moe_gate.nn.moe import layer as moe
from moe_gate.nn.parallel import exchange
from moe_gate.ops.experts import verbs

LAYERS = {
    "plain": {},
    "options": EVERY_OPTION,
    "latent": {"latent_size": 24, "bias": True},
    "own": {"experts": Scales},
    "idle": {"experts": Idle, "weigh_inputs": True},
}


def pair(world, **options):
    return make_layer(world, world.mesh(), **options), make_layer(world, **options)


def only_first(world):
    return [TOKENS] + [0] * (world.size - 1)


def to_first_rank(world):
    return torch.tensor([[0, 1]] * TOKENS, device=world.device)


class Given(nn.Module):
    """A gate whose ids are given, with any number of slots, repeats included. A negative id is a dropped slot."""

    hidden_size, num_experts = HIDDEN, EXPERTS

    def forward(self, x, indices):
        return Routing(x[..., : indices.shape[-1]].float().sigmoid(), indices, EXPERTS, indices >= 0)


def check_random_case(world, kind, counts, top_k, ids, seed):
    counts, generator = counts[: world.size], torch.Generator().manual_seed(seed)
    counts[seed % world.size] += 1
    indices = torch.tensor(ids)[torch.randint(len(ids), (sum(counts), top_k), generator=generator)].to(world.device)
    layer, alone = pair(world, gate=Given, **LAYERS[kind])
    assert_like_one_process(world, layer, alone, counts, indices=indices)


@given(
    kind=st.sampled_from(list(LAYERS)),
    counts=st.lists(st.sampled_from([0, 1, 37, 199]), min_size=4, max_size=4),
    top_k=st.integers(1, 5),
    ids=st.lists(st.integers(-1, EXPERTS - 1), min_size=1, max_size=12),
    seed=st.integers(0, 99),
)
def test_any_tokens_and_choices_give_one_process_its_results(ranks, kind, counts, top_k, ids, seed):
    ranks.run(check_random_case, kind=kind, counts=counts, top_k=top_k, ids=ids, seed=seed)


@pytest.mark.parametrize("kind", LAYERS)
@on_ranks
def test_a_rank_may_send_nothing_or_receive_nothing(world, kind):
    for counts in None, only_first(world), only_first(world)[::-1]:
        for arguments in {}, {"indices": to_first_rank(world)}:
            assert_like_one_process(world, *pair(world, **LAYERS[kind]), counts, **arguments)


@on_ranks
def test_masked_tokens_stay_at_home_even_if_a_rank_has_no_others(world):
    mask = (torch.arange(TOKENS) % 3 > 0).to(world.device)
    mask[: TOKENS // world.size] = False
    x = tokens(world).masked_fill(~mask[:, None], torch.nan)
    for kind in "plain", "latent":
        assert_like_one_process(world, *pair(world, **LAYERS[kind]), x=x, mask=mask)


@on_ranks
def test_batches_of_sequences_expert_choice_and_evaluation(world):
    layer, alone = pair(world, gate=lambda: ExpertChoiceGate(HIDDEN, EXPERTS, 1.5, backend=world.backend))
    x = tokens(world, seed=world.rank).view(4, -1, HIDDEN)  # An expert chooses among one rank's tokens.
    assert_close(step(layer, x), step(alone, x))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_close([layer.eval()(x)], [alone.eval()(x)])


@pytest.mark.parametrize("trained", ["gate", "experts", "shared_experts", None])
@on_ranks
def test_a_rank_that_needs_no_gradient_still_serves_the_others(world, trained):
    layers = pair(world)
    for layer in layers:
        for name, child in layer.named_children():
            child.requires_grad_(name == trained)
    assert_like_one_process(world, *layers, only_first(world))


@only("gloo2")
@on_ranks
def test_a_frozen_layer_on_frozen_tokens_makes_no_graph(world):
    assert not make_layer(world, world.mesh()).requires_grad_(False)(tokens(world)).requires_grad


@pytest.mark.parametrize("kind", ["plain", "latent", "idle"])
@on_ranks
def test_checkpoints_repeat_the_same_collectives_on_every_rank(world, kind):
    options, indices = LAYERS[kind] | {"shared_intermediate_size": None}, to_first_rank(world)
    for name, counts in ("reentrant", None), ("non-reentrant", None), ("non-reentrant", only_first(world)):
        layer, alone = pair(world, **options)

        def run(x, indices, layer=layer, name=name):
            return CHECKPOINTS[name](layer, x, None, indices)

        assert_like_one_process(world, layer, alone, counts, run=run, indices=indices)
    layer, alone = pair(world, **options)
    layer.experts = checkpoint_wrapper(layer.experts)
    assert_like_one_process(world, layer, alone, indices=indices)


def selectively(layer, saves):
    """The layer in a checkpoint that saves the operators for whose names `saves` is true."""
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda _, op, *args, **options: saves(str(op)))
    return functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("kind", ["plain", "idle"])
@on_ranks
def test_a_selective_checkpoint_that_saves_the_exchange_does_not_repeat_it(world, kind):
    forward, backward, before = 4 + (kind == "idle"), 3, unfinished_collectives()
    for saved, passes in ("all_to_all", 1), ("c10d", 1), ("wait_tensor", 2):
        for counts in None, only_first(world):
            layer, alone = pair(world, **LAYERS[kind])
            run = selectively(layer, lambda name, saved=saved: saved in name)
            assert_like_one_process(world, layer, alone, counts, run=run)
        with CountExchanges() as exchanges:
            step(run, tokens(world))
        assert exchanges.count == passes * forward + backward
    assert unfinished_collectives() == before


@only("gloo2")
@on_ranks
def test_a_selective_checkpoint_that_saves_collectives_keeps_the_global_balance_loss(world):
    results = []
    for wrap in lambda layer: layer, lambda layer: selectively(layer, lambda name: "c10d" in name):
        layer = make_layer(world, world.mesh())
        layer.gate.balance_coeff, layer.gate.balance_group = 100.0, dist.group.WORLD
        moe_gate.set_auxiliary_loss_scale(layer, 1)
        results.append(step(wrap(layer), tokens(world, seed=world.rank)) + gradients(layer))
    assert_close(*results)


@on_ranks
def test_a_recomputation_that_stops_in_the_shared_expert_leaves_no_transfer_behind(world):
    (layer, alone), x, before = pair(world), tokens(world), unfinished_collectives()
    for each in layer, alone:
        each.requires_grad_(False).shared_experts.requires_grad_()
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    alone(x).sum().backward()
    assert unfinished_collectives() == before
    assert_close(gradients(layer), gradients(alone))


@only("gloo2", "nccl2")
@on_ranks
def test_it_runs_inside_compiled_code_and_anomaly_detection(world):
    layer, alone = pair(world)
    compiled = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend="eager")
    assert_like_one_process(world, layer, alone, run=compiled)
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        assert_like_one_process(world, *pair(world))


@only("gloo2")
@on_ranks
def test_the_definition_has_a_double_backward(world):
    results = []
    for layer, part in zip(pair(world, dtype=torch.float64), (own_part(world), slice(None)), strict=True):
        x = tokens(world, dtype=torch.float64)[part].requires_grad_()
        (d_x,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        results += torch.autograd.grad(d_x.square().sum(), x)
    torch.testing.assert_close(results[0], results[1][own_part(world)])


@on_ranks
def test_autocast_sends_16_bit_rows_and_keeps_float32_gradients(world):
    with torch.autocast(world.device, torch.bfloat16), watch_wire() as wire:
        layer, alone = pair(world, dtype=torch.float32)
        assert_like_one_process(world, layer, alone, x=tokens(world, dtype=torch.float32), rounded=True)
    assert {call.args[0].dtype for call in wire.call_args_list if call.args[0].shape[1] == HIDDEN} == {torch.bfloat16}
    assert {each.dtype for each in gradients(layer)} == {torch.float32}


def watch_wire():
    return mock.patch.object(exchange, "start_all_to_all", wraps=exchange.start_all_to_all)


@pytest.mark.parametrize("latent_size", [None, 24])
@on_ranks
def test_a_token_goes_to_a_rank_once_at_the_documented_cost(world, latent_size):
    layer, top_k = make_layer(world, world.mesh(), gate=Given, dtype=torch.bfloat16, latent_size=latent_size), 4
    indices = torch.tensor([[0, 1, 6, 7]] * TOKENS, device=world.device)  # Four experts on two ranks.
    with watch_wire() as wire:
        step(layer, tokens(world, dtype=torch.bfloat16), indices=indices)
    _counts, *transfers = (call.args[0] for call in wire.call_args_list)
    sent = torch.tensor(sum(each.nbytes for each in transfers), device=world.device)
    dist.all_reduce(sent)
    copies, passes = 2 * TOKENS * world.size, 2
    assert sent == copies * passes * (4 * (latent_size or HIDDEN) + 8 * top_k)


@on_ranks
def test_received_rows_go_to_the_experts_by_index(world):
    layer = make_layer(world, world.mesh())
    watch = functools.partial(mock.patch.object, verbs)
    with (
        mock.patch.multiple(moe, dispatch_rows=None, combine_rows=None),
        watch("dispatch_rows", wraps=verbs.dispatch_rows) as dispatch,
        watch("_checked", verbs.LaunchCache()),  # A repeated call would pass the next one by.
        watch("fused_experts", wraps=verbs.fused_experts) as fused,
    ):
        step(layer, tokens(world))
    down_proj = layer.experts.down_proj.to_local()
    is_fused = verbs.choose(world.backend, down_proj, 1, verbs.Projection(down_proj)).runs_whole_layer
    assert (fused.call_count, dispatch.call_count) == ((1, 0) if is_fused else (0, 1))


@on_ranks
def test_the_shared_expert_runs_while_rows_travel_in_both_passes(world):
    layer, seen, before = make_layer(world, world.mesh()), [], unfinished_collectives()
    layer.shared_experts.register_forward_hook(lambda *_: seen.append(unfinished_collectives() - before))
    layer.shared_experts.up_proj.weight.register_hook(lambda _: seen.append(unfinished_collectives() - before))
    step(layer, tokens(world))
    assert seen == [2, 2] and unfinished_collectives() == before  # The rows, and their slots.


class Narrow(Scales):
    def forward(self, rows, offsets):
        return super().forward(rows, offsets)[:, :8] if len(rows) else rows


@on_ranks
def test_one_ranks_mistake_raises_on_all_and_leaves_the_layer_usable(world):
    (layer, alone), is_odd = pair(world, gate=Given), world.rank == 1
    x, indices = tokens(world), to_first_rank(world)
    with pytest.raises(ValueError, match="tokens' dtypes"):
        layer(x.half() if is_odd else x, indices=indices)
    with pytest.raises(ValueError, match="slots per token"):
        layer(x, indices=indices[:, : 2 - is_odd])
    with pytest.raises(ValueError, match=r"ranks \[1\] of expert_group have expert ids outside \[0, 8\)"):
        layer(x, indices=indices + EXPERTS * is_odd)
    with pytest.raises(ValueError, match=r"gradients are off on ranks \[1\]"), torch.set_grad_enabled(not is_odd):
        layer(x, indices=indices)
    with pytest.raises(ValueError, match="must agree, even with no rows"):
        make_layer(world, world.mesh(), gate=Given, experts=Narrow)(x, indices=indices)
    assert_like_one_process(world, layer, alone, indices=indices)


@only("gloo2")
@on_ranks
def test_dtensor_tokens_are_refused_with_the_remedy(world):
    gate = moe_gate.TopKGate(HIDDEN, EXPERTS, 2)
    modules = [gate, ExpertChoiceGate(HIDDEN, EXPERTS, 1.5), *pair(world), make_layer(world, gate=Given)]
    modules += [moe_gate.MixtureOfAttention(gate, 2, 16), moe_gate.RoutedAttention(gate, 2, 16)]
    routing, weights = gate(tokens(world)[None]), (torch.ones(EXPERTS, 16, HIDDEN), torch.ones(EXPERTS, HIDDEN, 8))
    modules += [lambda x: moe_gate.route(x, gate.weight, 2), lambda x: moe_gate.select(x, 2)]
    modules += [lambda x: moe_gate.dispatch(x, routing), lambda x: moe_gate.apply_experts(x, routing, *weights)]
    modules += [moe_gate.TopKGate(HIDDEN, EXPERTS, 2, jitter=0.1)]
    for placement in Shard(1), Replicate():
        x = DTensor.from_local(tokens(world)[None], world.mesh(), [placement])
        for module in modules:
            with pytest.raises(ValueError, match=r"x is a DTensor.*x\.to_local\(\)"):
                module(x)


@on_ranks
def test_a_buffer_belongs_to_its_expert(world):
    class Constants(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("value", torch.tensor([1.0, 10, 100, 1000]))

        def forward(self, rows, offsets):
            return self.value.repeat_interleave(offsets.diff(prepend=offsets.new_zeros(1)))[:, None]

    with torch.device(world.device):
        layer = MoE(moe_gate.TopKGate(16, 4, 2, backend="torch"), experts=Constants(), expert_group=world.mesh())
        assert layer(torch.zeros(1, 16), indices=torch.tensor([[2, 3]])).item() == 550
