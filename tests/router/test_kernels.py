"""What only the kernels have: schedules, counters, dependent launches and operators."""

import ctypes
import itertools
from dataclasses import replace
from pathlib import Path

import oracle
import pytest
import torch
import torch.nn.functional as F
from backends import SCHEDULES, on
from problems import make_problem
from variants import VARIANTS

import moe_gate
from moe_gate import jit
from moe_gate.cuda.router import Call, Forward, forward_for, schedule, split, tiled
from moe_gate.cuda.router.clusters import measure_card
from moe_gate.cuda.router.options import Problem, Split, Tiled
from moe_gate.ops.router.linear import logits_of

pytestmark = pytest.mark.gpu

MODELS = ["mixtral", "olmoe", "qwen3", "gpt_oss", "deepseek_v3", "kimi_k2", "qwen3_next"]
CUTLASS_NODE = jit.Build("CUTLASS's top-K node", Path(__file__).with_name("cutlass_top_k.cu").read_text(), "sm_90a")


def forward_of(variant, hidden, stats=False):
    rule, dtype, selection_bias = VARIANTS[variant]
    device = torch.device("cuda", torch.cuda.current_device())
    call = Call(rule, dtype, dtype, hidden, device, selection_bias=selection_bias, stats=stats)
    return forward_for(call)


@on("persistent", "split")
@pytest.mark.parametrize("variant", ["mixtral", "gpt_oss"])
@pytest.mark.hopper
def test_dense_agrees_with_the_node_of_cutlass(backend, variant):
    problem = backend.problem(variant, 1031)
    (library,) = jit.load([CUTLASS_NODE])
    theirs = torch.full((1031, problem.rule.experts), torch.nan, device="cuda")
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (problem.x, problem.weight, theirs))
    assert library.top_k_softmax(*pointers, *problem.x.shape, problem.rule.top_k) == 0
    torch.testing.assert_close(backend.run(problem).dense(), theirs, rtol=1e-4, atol=1e-6)


@on("cutlass", "cutlass:float32")
@pytest.mark.parametrize("variant", MODELS)
@pytest.mark.hopper
def test_exact_ties_on_both_sides_of_every_switch(backend, variant):
    hidden = moe_gate.PRESETS[variant.replace("_", "-")].hidden_size
    card, rule = measure_card(torch.device("cuda", 0)), VARIANTS[variant].rule
    counts = sorted({schedule.bucket(tokens) for tokens in range(1, 20_000)})
    problems = [Problem(rule, tokens, hidden, float32_weight=backend.widens) for tokens in counts]
    chosen = {each.tokens: schedule.choose(each, card) for each in problems}
    switches = [below for below, above in itertools.pairwise(counts) if chosen[below] != chosen[above]]
    assert len(switches) > 3
    problem = backend.problem(variant, 20_000, hidden=hidden, integers=True)
    whole = backend.run(problem)
    oracle.check(whole, problem)
    for tokens in {below + step for below in switches for step in (0, 1)}:
        part = backend.run(problem.rows(slice(tokens)))
        assert torch.equal(part.indices, whole.indices[:tokens]), chosen[schedule.bucket(tokens)]
        torch.testing.assert_close(part.weights, whole.weights[:tokens], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "variant",
    ["mixtral", "8_of_60", "groups_of_20", "deepseek_v3", "biased_257", "nemotron_3", "capped_601", "32_of_1024"],
)
@pytest.mark.parametrize("tokens", [1, 3, 199])
@pytest.mark.parametrize("hidden", [1096, 1100])  # The decode kernel takes only a multiple of 8.
@pytest.mark.hopper
def test_every_schedule_that_could_be_chosen(variant, tokens, hidden):
    problem = make_problem(torch.device("cuda"), variant, tokens, hidden=hidden, integers=True, masked=tokens > 1)
    forward, inference = forward_of(variant, hidden, stats=True), forward_of(variant, hidden)
    operands = problem.x, problem.weight, None, problem.selection_bias, problem.mask, None, logits_of
    weights, ids, _, *stats, _, _ = expected = forward(*operands)
    kept = None if problem.mask is None else problem.mask[:, None].expand_as(ids)
    oracle.check(moe_gate.Routing(weights, ids, problem.rule.experts, kept, None, *stats), problem)
    try:
        for option in schedule.candidates(Problem(problem.rule, tokens, hidden), measure_card(forward.call.device)):
            forward.use(option, problem.x.shape)
            inference.use(option, problem.x.shape)
            result = forward(*operands)
            torch.testing.assert_close(result, expected, rtol=2e-5, atol=1e-7, msg=str(option))
            torch.testing.assert_close(inference(*operands)[:2], result[:2], rtol=0, atol=0, msg=str(option))
    finally:
        forward.launches.clear()
        inference.launches.clear()


def tiles_of_one_wave(problem):
    for size, splits in itertools.product(tiled.ONE_WAVE_SIZES, (1, 5)):
        yield Tiled(size, 128, splits, stages=3, ctas=1000)


def tiles_of_ping_pong(problem):
    """The ring of stages goes on from one warpgroup's tile to the next."""
    for size, splits in itertools.product(tiled.PING_PONG_SIZES, (1, 5)):
        yield Tiled(size, 128, splits, stages=3, ctas=5)


def split_tiles(problem):
    for width, splits in itertools.product((64, 128, 192, 256)[: -(-problem.rule.experts // 64)], (1, 2)):
        for size in split.token_sizes(width, problem):
            yield Split(size, width, splits, stages=3, warps=16, packed=True)


@pytest.mark.parametrize("variant", ["groups_of_20", "biased_257", "nemotron_3"])
@pytest.mark.parametrize("options", [tiles_of_one_wave, tiles_of_ping_pong, split_tiles])
@pytest.mark.hopper
def test_every_size_of_tile(variant, options):
    """Each size has its own code."""
    problem = make_problem(torch.device("cuda"), variant, 599, hidden=712, integers=True)
    forward, operands = forward_of(variant, 712), (problem.x, problem.weight, None, problem.selection_bias, None, None)
    expected = forward(*operands, logits_of)[:2]
    oracle.check(moe_gate.Routing(*expected, problem.rule.experts), problem)
    try:
        for option in options(forward.call.problem(599)):
            forward.use(option, problem.x.shape)
            forward(-problem.x, *operands[1:])  # Or memory that a tile skips may hold the last option's right values.
            torch.testing.assert_close(forward(*operands)[:2], expected, rtol=2e-5, atol=1e-7, msg=str(option))
    finally:
        forward.launches.clear()


@pytest.mark.parametrize("variant", ["8_of_60", "biased_257", "kimi_k2", "fp16"])
@pytest.mark.parametrize("hidden", [8, 72, 2056, 8192, 8200, 20_000])
@pytest.mark.hopper
def test_a_single_token_is_multiplied_exactly_in_any_number_of_slices(variant, hidden):
    """A slice may be empty, partly filled or as long as it may be. Beyond each row of both operands lie NaNs."""
    problem = make_problem(torch.device("cuda"), variant, 1, hidden=hidden, integers=True)
    dense = torch.randint(-3, 4, problem.weight.shape, generator=torch.Generator().manual_seed(0)).to(problem.weight)
    x, weight = (F.pad(each, (0, 64, 0, 8), value=torch.nan)[:-8, :-64] for each in (problem.x, dense))
    forward = Forward(forward_of(variant, hidden).call._replace(logits=True))
    options = schedule.candidates(Problem(problem.rule, 1, hidden), measure_card(forward.call.device))
    gemvs = [option for option in options if option.kind == "decode" and option.is_gemv]
    assert min(option.splits for option in gemvs) == -(-hidden // 8192)
    for option in gemvs:
        forward.use(option, problem.x.shape)
        logits = forward(x, weight, None, problem.selection_bias, None, None)[2]
        assert torch.equal(logits.double(), problem.x.double() @ weight.double().T), option


@pytest.mark.parametrize("variant", ["kimi_k2", "qwen3_next", "nemotron_3", "capped_601", "32_of_1024"])
@pytest.mark.parametrize("kind", ["decode", "tiled"])
@pytest.mark.hopper
def test_a_team_routes_any_row_as_a_warp_does(variant, kind):
    """Its rows are NaNs, infinities and ties, few and many, which a linear bias of each expert's own brings in."""
    problem = make_problem(torch.device("cuda"), variant, 37, hidden=512, masked=True)
    problem.x[1], problem.x[2], problem.x[4, 0] = 0, torch.nan, torch.inf
    experts, forward = problem.rule.experts, forward_of(variant, 512)
    options = schedule.candidates(Problem(problem.rule, 37, 512), measure_card(forward.call.device))
    option = next(each for each in options if each.kind == kind and each.team)
    odd = [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e30]
    try:
        for value, count in itertools.product(odd, [1, 5, 40, experts - 3, experts]):
            bias = torch.zeros(experts, device="cuda")
            bias[torch.randperm(experts, generator=torch.Generator().manual_seed(count))[:count]] = value
            results = []
            for team in True, False:
                forward.use(replace(option, team=team), problem.x.shape)
                results.append(forward(problem.x, problem.weight, bias, problem.selection_bias, problem.mask, None)[:2])
            torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg=f"{count} of {value}")
    finally:
        forward.launches.clear()


@on("cutlass")
@pytest.mark.hopper
def test_a_wide_gate_is_tiled_for_a_large_batch(backend):
    problem, forward = backend.problem("16_of_896", 8192, hidden=7168, integers=True), forward_of("16_of_896", 7168)
    forward.launches.clear()
    whole = backend.run(problem)
    oracle.check(whole, problem)
    assert torch.equal(backend.run(problem.rows(slice(16))).indices, whole.indices[:16])
    assert [launch.option.kind for launch in forward.launches.values()] == ["tiled", "decode"]


@on("select")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_may_start_anywhere(backend, dtype):
    logits = torch.randn(37 * 128 + 1, device="cuda").to(dtype)[1:].view(37, 128)
    oracle.check_same_bits(backend.select(logits, 8), backend.select(logits.clone(), 8))


@pytest.mark.hopper
def test_decode_with_more_selectors_than_the_card_holds():
    """Selectors that started ahead of the multipliers would fill every SM, and wait for ever."""
    problem = make_problem(torch.device("cuda"), "mixtral", 4096, hidden=4096, integers=True)
    forward = forward_of("mixtral", 4096)
    card = measure_card(forward.call.device)
    options = [each for each in schedule.candidates(Problem(problem.rule, 4096, 4096), card) if each.kind == "decode"]
    assert options
    try:
        for option in options:
            assert option.selectors > 2 * card.resident()
            forward.use(option, problem.x.shape)
            weights, ids, *_ = forward(problem.x, problem.weight, None, None, None, None)
            oracle.check(moe_gate.Routing(weights, ids, problem.rule.experts), problem)
    finally:
        forward.launches.clear()


@on("decode")
def test_workspaces_are_not_shared_by_streams_or_graphs(backend):
    problems = [backend.problem("deepseek_v3", 16, hidden=7168, seed=seed) for seed in range(4)]
    expected = [backend.run(problem) for problem in problems]
    graphs, results = [], []
    for problem in problems[:2]:  # Both are captured on torch's one capture stream.
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append([backend.run(problem) for _ in range(50)])
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # So that all four queues fill, and then run at once.
    for stream, graph in zip(streams, graphs, strict=False):
        with torch.cuda.stream(stream):
            for _ in range(3):
                graph.replay()
    for stream, problem in zip(streams[2:], problems[2:], strict=True):
        with torch.cuda.stream(stream):
            results.append([backend.run(problem) for _ in range(150)])
    torch.cuda.synchronize()
    for routings, wanted in zip(results, expected, strict=True):
        for routing in routings:
            oracle.check_same_bits(routing, wanted)


@on("decode")
def test_more_live_graphs_than_the_pool_can_serve(backend):
    problem = backend.problem("qwen3_next", 256)  # Half a megabyte or more each, from a pool of 32.
    expected = backend.run(problem)
    graphs = [torch.cuda.CUDAGraph() for _ in range(72)]
    routings = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for graph in graphs:
            graph.capture_begin()
            routings.append(backend.run(problem))
            graph.capture_end()
    for graph, routing in zip(graphs, routings, strict=True):
        graph.replay()
        graph.replay()
        oracle.check_same_bits(routing, expected)


@on("decode")
def test_graphs_that_share_workspaces_never_use_up_the_pool(backend):
    problems = [backend.problem("qwen3_next", 256, seed=seed) for seed in range(2)]
    expected = [backend.run(problem) for problem in problems]
    graphs = [torch.cuda.CUDAGraph() for _ in range(72)]
    routings = []
    with torch.cuda.stream(torch.cuda.Stream()), moe_gate.share_workspaces():
        for index, graph in enumerate(graphs):
            graph.capture_begin()
            routings.append(backend.run(problems[index % 2]))
            graph.capture_end()
    del graphs[:2], routings[:2]  # The graph that first borrowed the workspace takes nothing with it.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for graph in graphs:
            graph.replay()
        torch.cuda.synchronize()
    launches = {each.name for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA}
    assert len(launches) == 1 and "decode_kernel" in launches.pop()  # A temporary would take a launch to zero it.
    for index, routing in enumerate(routings):
        oracle.check_same_bits(routing, expected[index % 2])


@on(*SCHEDULES)
def test_a_launch_reads_what_the_previous_one_wrote(backend):
    """Our kernels release their successors early, so they are the hardest predecessors that a launch can have."""
    first = backend.problem("deepseek_v3", 8192, hidden=7168, round_logits=True)
    second = backend.problem("deepseek_v3", 16)

    def chain():
        # The first launch's last logits become the second's selection bias, and as bits its weight.
        logits = backend.run(first, return_logits=True).logits
        weight = logits[-256:].view(torch.bfloat16)
        options = second.options | {"selection_bias": logits[-1]}
        return backend.route(second.x, weight, **options), weight, options

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routing, weight, options = chain()
    for _ in range(3):
        first.x.normal_()
        graph.replay()
        torch.cuda.synchronize()
        oracle.check_same_bits(routing, backend.route(second.x, weight, **options))


@on("cutlass")
@pytest.mark.parametrize("variant", ["qwen3", "qwen3_next"])
@pytest.mark.parametrize("tokens", [1, 128, 4096, 65_536])
@pytest.mark.hopper
def test_a_call_allocates_little_beyond_its_outputs(backend, variant, tokens):
    problem = backend.problem(variant, tokens, hidden=2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    routing = backend.run(problem)
    assert torch.cuda.max_memory_allocated() - before - routing.weights.nbytes - routing.indices.nbytes < 5 * 2**20


@on("cutlass")
def test_a_call_waits_for_one_kernel_and_starts_the_rest(backend, monkeypatch):
    problem = backend.problem("qwen3", 20_000, hidden=1024)
    forward, load, started, awaited = Forward(forward_of("qwen3", 1024).call), jit.load, [], []
    monkeypatch.setattr(jit, "build_in_background", started.extend)
    monkeypatch.setattr(jit, "load", lambda builds: awaited.extend(builds) or load(builds))
    for tokens in 1, 7, 199, 4096, 20_000:
        assert len(forward(problem.x[:tokens], problem.weight, None, None, None, None)[0]) == tokens
        if tokens == 1:
            assert len([build for build in awaited if "clusters" not in build.name]) == 1
    assert set(awaited) <= set(started)


@on("cutlass")
def test_a_renormalised_rule_saves_only_the_chosen(backend):
    problem = backend.problem("qwen3", 199)
    problem.weight.requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
        backend.run(problem)
    assert sorted(saved) == sorted([problem.x.shape, problem.weight.shape, (199, 8), (199, 8)])


@on("cutlass")
@pytest.mark.parametrize("stats", [False, True])
def test_only_the_logits_gradient_lives_beside_that_of_x(backend, stats):
    problem = backend.problem("qwen3", 512, hidden=768)  # Under 1 MB, where the allocator rounds to 512 bytes.
    leaves = problem.x.requires_grad_(), problem.weight.requires_grad_()
    for _ in range(2):  # cuBLAS allocates its workspace in the first.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(backend.run(problem, stats=stats).weights.square().sum(), leaves)
    logits_gradient, scalars = 512 * 128 * 2, 4096
    assert torch.cuda.max_memory_allocated() - before <= sum(x.nbytes for x in leaves) + logits_gradient + scalars


class Wrapper(torch.Tensor):
    """Like the result of a functional collective, it has no address of its own."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return operator(*args, **kwargs)

    __torch_function__ = torch._C._disabled_torch_function_impl


@on("cutlass")
@pytest.mark.parametrize("name", ["bias", "mask", "indices"])
def test_a_tensor_subclass_is_not_ignored(backend, name):
    problem = backend.problem("qwen3", 37, bias=True, masked=True, replay=True)
    oracle.check(backend.run(replace(problem, **{name: Wrapper(getattr(problem, name))})), problem)


@on("cutlass")
def test_double_backward_is_refused(backend):
    problem = backend.problem("qwen3", 5)
    problem.x.requires_grad_()
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(backend.run(problem).weights.square().sum(), problem.x, create_graph=True)


@pytest.mark.parametrize(("given_logits", "dense"), [(False, False), (False, True), (True, True)])
def test_opcheck(given_logits, dense):
    p = make_problem(torch.device("cuda"), "qwen3", 37, given_logits=given_logits, bias=not given_logits)
    operands = [None if tensor is None else tensor.requires_grad_() for tensor in (p.x, p.weight, p.bias)]
    mask = torch.arange(37, device="cuda") % 3 > 0
    rule = list(vars(p.rule).values())
    arguments = (*operands, None, mask, None, dense, dense, not dense, False, torch.int64, False, *rule[1:])
    assert set(torch.library.opcheck(torch.ops.moe_gate.route, arguments).values()) == {"SUCCESS"}

    with torch.no_grad():
        weights, ids, logits, counts, shares, balance, z, picked, _ = torch.ops.moe_gate.route(*arguments)
    incoming = (counts, weights, logits, shares, balance, z) if dense else (None, weights, None, None, None, None)
    arguments = (logits if dense else picked, ids, mask, *incoming, dense, torch.bfloat16, *rule)
    assert set(torch.library.opcheck(torch.ops.moe_gate.route_backward, arguments).values()) == {"SUCCESS"}
