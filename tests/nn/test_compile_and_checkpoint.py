"""Gates under the compiler, export, CUDA graphs, autocast and checkpointing, on the definition and on the kernels."""

import copy
from contextlib import contextmanager

import pytest
import torch
from gate_models import CHECKPOINTS, COEFFS, HIDDEN, Model, assert_same, backward, step, step_by_hand, tokens
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moe_gate
from moe_gate import ExpertChoiceGate, Routing, TopKGate

CPU = {"device": "cpu", "dtype": torch.float32}
GPU = {"device": "cuda", "dtype": torch.bfloat16}
COMPOSED = {"capacity_factor": 1.0, "sinkhorn_iterations": 2}


@pytest.fixture(params=[pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)])
def place(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def on(place):
    return place | {"backend": "cutlass" if place is GPU else "torch"}


def preset(name, place, **options):
    return TopKGate.from_preset(name, **({"hidden_size": HIDDEN} | on(place) | options))


def padding(x):
    """A mask that hides every fifth token."""
    return (torch.arange(x.shape[:-1].numel(), device=x.device) % 5 != 0).view(x.shape[:-1])


def assert_counted_once(model, real_tokens):
    loads = moe_gate.expert_load(model, reset=True).values()
    assert [load.sum().item() for load in loads] == [real_tokens * gate.top_k for gate in model.gates]


@pytest.mark.parametrize("checkpointing", CHECKPOINTS)
@pytest.mark.parametrize("compiled", ["nothing", "blocks", "model", "model and loss"])
def test_a_step_trains_and_counts_the_same_however_it_runs(place, checkpointing, compiled):
    presets = ("mixtral", "deepseek-v3") if compiled == "nothing" else ("mixtral",)
    model = Model(presets, checkpointing, **COEFFS, **on(place))
    x = tokens(3, 20, **place)
    mask = padding(x)
    expected = {scale: step_by_hand(model, x, mask, scale) for scale in (0.25, 8.0)}

    options = {"backend": "aot_eager", "fullgraph": True}
    if compiled == "blocks":
        for block in model.blocks:
            block.compile(**options)
    forward = torch.compile(model, **options) if compiled == "model" else model

    def loss(x, mask):
        return moe_gate.add_auxiliary_losses(model, forward(x, mask).square().mean())

    if compiled == "model and loss":
        loss = torch.compile(loss, **options)
    for scale, wanted in expected.items():  # A scale that changes shows whether it is read in time.
        assert_same(backward(model, x, loss(x, mask), scale), wanted)
        assert_counted_once(model, 48)


def test_inductor_takes_any_token_count_forward_and_backward(place):
    presets = ("qwen3", "deepseek-v3") if place is GPU else ("mixtral",)
    model = Model(presets, "non-reentrant", balance_coeff=0.7, z_coeff=0.05, **on(place))
    compiled = torch.compile(model, fullgraph=True)
    for count, scale in (37, 0.25), (5, 8.0), (199, 1.0):
        x = tokens(count, seed=count, **place)
        expected = step_by_hand(model, x, scale=scale)
        torch._dynamo.mark_dynamic(x, 0)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(step(compiled, x, scale=scale), expected)
        assert_counted_once(model, count)


@pytest.mark.parametrize("kind", ["top-k", "expert choice"])
def test_composed_features_compile_into_one_graph(place, kind):
    if kind == "top-k":
        gate = preset("mixtral", place, balance_coeff=0.7, z_coeff=0.05, **COMPOSED)
        moe_gate.set_auxiliary_loss_scale(gate, 1)
    else:
        gate = ExpertChoiceGate(HIDDEN, 8, 2.0, backend="torch", **place)
    compiled = torch.compile(gate, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in 37, 50:
        x = tokens(count, **place)
        got, wanted = compiled(x, padding(x)), gate(x, padding(x))
        assert torch.equal(got.kept, wanted.kept)
        assert_same([got.dense()], [wanted.dense()])
        assert_same(*(torch.autograd.grad(r.weights.square().sum(), [x, gate.weight]) for r in (got, wanted)))


@pytest.mark.parametrize("name", ["add_once", "clear", "read_scale"])
def test_opcheck_of_the_accumulators(name):
    """`write_scale` hides its write on purpose. The tests with a changing scale hold it to its word."""
    one, other = torch.ones(2, 3)
    arguments = {"add_once": (one.clone(), other, True), "clear": (one.clone(),), "read_scale": (one, other, None)}[
        name
    ]
    assert set(torch.library.opcheck(getattr(torch.ops.moe_gate, name), arguments).values()) == {"SUCCESS"}


def test_the_compiler_knows_that_the_accumulators_stay_in_place():
    """Otherwise mode="reduce-overhead" would give up its CUDA graphs, because they are mutated inputs."""
    static = []

    def note_static_inputs(graph, inputs):
        static.extend(inputs[i].shape for i in torch._guards.TracingContext.get().fw_metadata.static_input_indices)
        return make_boxed_func(graph)

    gate = TopKGate(HIDDEN, 8, 2, z_coeff=0.1, track_load=True)
    torch.compiler.reset()
    torch.compile(gate, backend=aot_autograd(fw_compiler=note_static_inputs), fullgraph=True)(tokens(9))
    assert sorted(static) == [(), (3,), (8,), (8, HIDDEN)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compiled", [False, True])
def test_passes_without_gradients_are_not_counted(place, mode, compiled):
    gate = preset("mixtral", place, z_coeff=1.0, track_load=True)
    with mode():
        (torch.compile(gate, backend="aot_eager", fullgraph=True) if compiled else gate)(tokens(9, **place).detach())
    assert not gate.load.any()
    assert not moe_gate.auxiliary_losses(gate)["z"].any()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_any_token_count(place, training, strict):
    gate = preset("deepseek-v3", place).train(training)
    gate.selection_bias.normal_(std=0.1)
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(gate, (tokens(37, **place).detach(),), dynamic_shapes=shapes, strict=strict)
    x = tokens(199, **place).detach()
    got, wanted = program.module()(x), gate(x)
    assert isinstance(got, Routing)
    assert torch.equal(got.indices, wanted.indices)
    assert_same([got.weights], [wanted.weights])


@pytest.mark.parametrize("checkpointing", CHECKPOINTS)
def test_a_routing_leaves_a_checkpoint_and_the_load_counts_once(place, checkpointing):
    gate = preset("mixtral", place, stats=True)
    x = tokens(8, **place)
    routing = Routing(*CHECKPOINTS[checkpointing](gate, x))  # The reentrant kind returns a plain tuple.
    routing.balance_loss().backward()
    gate.eval()(x)
    assert gate.load.sum() == 16
    assert torch.equal(gate.load, routing.counts)
    assert gate.weight.grad.any()
    assert_same([gate.weight.grad], torch.autograd.grad(gate(x).balance_loss(), gate.weight))


def test_selective_checkpointing(place):
    def policy(ctx, op, *args, **kwargs):
        saved = op in (torch.ops.aten.mm.default, torch.ops.moe_gate.route.default)
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    model = Model(["mixtral"], **COEFFS, **on(place))
    x = tokens(3, 20, **place)
    expected = step_by_hand(model, x, scale=0.25)
    model.run = lambda *args: checkpoint(
        *args, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy)
    )
    assert_same(step(model, x, scale=0.25), expected)
    assert_counted_once(model, 60)


def test_autocast_casts_the_operands_and_keeps_float32_logits(place):
    gate = preset("deepseek-v3", place, dtype=torch.float32, return_logits=True)
    gate.selection_bias.normal_(std=0.1)
    cast = copy.deepcopy(gate).bfloat16()
    x = tokens(37, device=place["device"])
    with torch.autocast(place["device"], torch.bfloat16):
        got = gate(x)
    wanted = cast(x.bfloat16())
    assert got.weights.dtype == got.logits.dtype == torch.float32
    assert torch.equal(got.logits, wanted.logits)
    assert torch.equal(got.indices, wanted.indices)

    got.weights.square().sum().backward()
    wanted.weights.square().sum().backward()
    assert gate.weight.grad.dtype == torch.float32
    assert_same([gate.weight.grad.bfloat16()], [cast.weight.grad])


def test_composed_features_run_on_shapes_alone():
    """A meta tensor has no values, so any step that asked for one, and so waited for a GPU, would raise."""
    train_with_every_feature({"device": "meta", "dtype": torch.float32})()


@pytest.mark.gpu
def test_composed_features_never_wait_for_the_device():
    train = train_with_every_feature(GPU)
    train()  # Builds and loads the kernels.
    with synchronising_raises():
        train()


@pytest.mark.parametrize("balancing", ["sign", "quantile"])
def test_the_functions_of_a_whole_model_compile_whole(balancing):
    def report_and_update(model):
        losses, loads = moe_gate.auxiliary_losses(model, reset=True), moe_gate.expert_load(model, reset=True)
        return losses, loads, moe_gate.update_selection_bias(model, 0.5), model.gates[0].selection_bias

    torch.compiler.reset()
    model, twin = (Model(["mixtral"], **COEFFS, selection_bias=True, balancing=balancing) for _ in range(2))
    for each in model, twin:
        step(each, tokens(3, 20))
    got = torch.compile(report_and_update, backend="aot_eager", fullgraph=True)(model)
    torch.testing.assert_close(got, report_and_update(twin))
    assert got[-1].any()


def train_with_every_feature(place):
    models = [
        Model(["deepseek-v3"], **COEFFS, capacity_factor=1.0, drop_by="position", jitter=0.01, **on(place)),
        Model(["mixtral"], **COEFFS, **COMPOSED, **on(place)),
    ]
    choice = ExpertChoiceGate(HIDDEN, 8, 2.0, backend="torch", **place)
    x = tokens(3, 20, **place)
    mask = padding(x)

    def train():
        for model in models:
            with moe_gate.record(model) as recording:
                step(model, x, mask)
            with moe_gate.replay(model, recording):
                step(model, x, mask)
            assert moe_gate.load_stats(recording.load).idle.shape == (1,)
        moe_gate.update_selection_bias(models[0], 1e-3)
        choice(x, mask).weights.sum().backward()

    return train


@contextmanager
def synchronising_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function):
    """A CUDA graph of `function`, and the tensors that it leaves its result in."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 1000])
@torch.no_grad()
def test_a_cuda_graph_of_the_forward_pass_follows_its_input(count):
    gate = preset("qwen3", GPU).eval()
    x = tokens(count, **GPU).detach()
    graph, got = capture(lambda: gate(x))
    for seed in 1, 2:
        x.copy_(tokens(count, seed=seed, **GPU))
        graph.replay()
        wanted = gate(x)
        assert torch.equal(got.indices, wanted.indices)
        assert torch.equal(got.weights, wanted.weights)


@pytest.mark.gpu
def test_a_cuda_graph_of_a_training_step_trains_and_balances():
    def train(model, x):
        return step(model, x, scale=0.25), moe_gate.update_selection_bias(model, 1e-2)

    model = Model(**COEFFS, **on(GPU))
    x = tokens(3, 50, **GPU)
    graph, (gradients, loads) = capture(lambda: train(model, x))
    twin = copy.deepcopy(model)
    for seed in 1, 2:
        fresh = tokens(3, 50, seed=seed, **GPU)
        x.data.copy_(fresh.detach())
        graph.replay()
        wanted_gradients, wanted_loads = train(twin, fresh)
        assert_same(gradients, wanted_gradients)
        torch.testing.assert_close(loads, wanted_loads)
        assert torch.equal(model.gates[1].selection_bias, twin.gates[1].selection_bias)


def device_events(function):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


@pytest.mark.gpu
@pytest.mark.parametrize("count", [16, 16384])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "no_grad"])
@pytest.mark.hopper
def test_a_forward_pass_is_one_launch(count, training):
    gate = TopKGate(2048, 128, 8, backend="cutlass").cuda().bfloat16().train(training)
    x = torch.randn(count, 2048, **GPU)
    if not device_events(x.neg):
        pytest.skip("the profiler cannot see this device")
    gate(x)
    events = device_events(lambda: gate(x))
    assert len(events) == 1, events
