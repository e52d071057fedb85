"""Single cases with known answers: the faults that routers are known to have."""

import ctypes
from dataclasses import replace
from math import inf, nan

import oracle
import pytest
import torch
from backends import NAMES, SCHEDULES, WIDENED, on, on_gpu, params, using
from problems import HIDDEN, Problem
from variants import VARIANTS

SIGMOID = {"score": "sigmoid"}
TWO_GROUPS = {"score": "sigmoid", "num_groups": 2, "top_groups": 1}
GROUPS_OF_20 = {"num_groups": 8, "top_groups": 3, "group_top": 1}
SQRT_SOFTPLUS = {"score": "sqrt_softplus", "selection_bias": [0] * 256, "indices": [0, 1, 2, 3, 4, 5]}


@pytest.fixture(params=params([*NAMES, *WIDENED]))
def backend(request):
    with using(request.param) as backend:
        yield backend


def row(experts, rest, values):
    return [values.get(expert, rest) for expert in range(experts)]


# One token's logits, its options, and the ids and weights that it must get.
CASES = {
    "tie_goes_to_the_lower_id": ([2, 1, 1, 0], {}, [0, 1], [0.7311, 0.2689]),
    "zero_row": ([0] * 384, {}, list(range(8)), [1 / 8] * 8),
    "negative_zero_ties_with_zero": ([-0.0, 0.0, -0.0, 0.0], {}, [0, 1, 2], [1 / 3] * 3),
    "fewer_finite_logits_than_k": ([-inf, -inf, 0, -inf], {}, [2, 0, 1], [1, 0, 0]),
    "best_first": ([1, 2, 3, 0, -1, -2, -3, -4], {}, [2, 1, 0], [0.6652, 0.2447, 0.0900]),
    "softmax_over_all_experts": ([2, 1, 0, -1], {"renormalize": False}, [0, 1], [0.6439, 0.2369]),
    "scale_comes_last": ([2, 1, 0, -1], {"scale": 2.0}, [0, 1], [1.4621, 0.5379]),
    "replay": ([2, 1, 0, -1], {"indices": [2, 3]}, [2, 3], [0.7311, 0.2689]),
    "replay_keeps_its_order": ([2, 1, 0, -1], {"indices": [3, 0]}, [3, 0], [0.0474, 0.9526]),
    "large_logits_do_not_overflow": ([200, 201, 0, 0], {"renormalize": False}, [1, 0], [0.7311, 0.2689]),
    "underflow_makes_no_tie": ([0, -200, -150, -300], {}, [0, 2, 1], [1, 0, 0]),
    "saturation_makes_no_tie": ([30, 50, 40, 60, 0, 0, 0, 0], SIGMOID, [3, 1], [0.5, 0.5]),
    "sigmoid_underflow_equal": ([-200] * 8, SIGMOID, [0, 1], [0.5, 0.5]),
    "sigmoid_underflow_unequal": (row(8, -256, {5: -200, 2: -201}), SIGMOID, [5, 2], [0.7311, 0.2689]),
    "sigmoid_of_infinity": (row(8, -inf, {6: inf, 3: 0}), SIGMOID, [6, 3], [2 / 3, 1 / 3]),
    "sqrt_softplus_underflow": (
        row(256, -512, {0: -400, 1: -402}), SQRT_SOFTPLUS, [0, 1, 2, 3, 4, 5], [0.7311, 0.2689, 0, 0, 0, 0],
    ),
    "softcap_bounds_infinity": (
        row(48, -inf, {47: inf, 9: 0}), {"softcap": 1.0}, [47, 9, 0, 1], [0.6103, 0.2245, 0.0826, 0.0826],
    ),
    "negative_keys_beat_a_dropped_group": (
        [0] * 8, TWO_GROUPS | {"selection_bias": [-1, -1.1, -1.2, -1.3, -2, -2, -2, -2]}, [0, 1], [0.5, 0.5],
    ),
    "selection_bias_chooses_but_does_not_weigh": (
        row(8, 0, {5: -1}), TWO_GROUPS | {"selection_bias": row(8, 0, {5: 9})}, [5, 4], [0.3498, 0.6502],
    ),
    "group_ranks_by_its_best_two": (
        [9, -9, -9, -9, 1, 1, -9, -9], TWO_GROUPS | {"selection_bias": [0] * 8}, [4, 5], [0.5, 0.5],
    ),
    "group_tie_goes_to_the_lower_id": (
        [0, 0, 1, 1, 1, 1, 0, 0], TWO_GROUPS | {"selection_bias": [0] * 8}, [2, 3], [0.5, 0.5],
    ),
    "dropped_group_loses_to_minus_infinity": (
        row(160, -inf, {159: 0, 139: -1, 119: -2}), GROUPS_OF_20,
        [159, 139, 119, 100, 101, 102], [0.6652, 0.2447, 0.0900, 0, 0, 0],
    ),
    "nan_ranks_first": ([1, nan, 3, nan], {}, [1, 3, 2], [nan] * 3),
    "nan_ranks_above_infinity": (row(8, 0, {1: inf, 6: nan}), SIGMOID | {"renormalize": False}, [6, 1], [nan] * 2),
    "nan_group_ranks_first": (
        [9, 9, 9, 9, 0, 1, nan, 0], TWO_GROUPS | {"selection_bias": [0] * 8}, [6, 5], [nan] * 2,
    ),
    "nan_shows_though_not_replayed": ([2, 1, 0, nan], {"indices": [0, 1]}, [0, 1], [nan] * 2),
    "infinity_chosen": ([0, 1, inf, 0], {}, [2, 1], [nan] * 2),
    "infinity_not_replayed": ([2, 1, inf, 0], {"indices": [0, 1]}, [0, 1], [0.7311, 0.2689]),
    "infinity_in_the_denominator": ([2, 1, inf, 0], {"indices": [0, 1], "renormalize": False}, [0, 1], [nan] * 2),
    "softmax_of_nothing": ([-inf] * 4, {"renormalize": False}, [0, 1], [nan] * 2),
    "sigmoid_quotient_of_nothing": ([-inf] * 8, SIGMOID, [0, 1], [nan] * 2),
    "sqrt_softplus_quotient_of_nothing": (row(256, -inf, {9: 0}), SQRT_SOFTPLUS, [0, 1, 2, 3, 4, 5], [nan] * 6),
}  # fmt: skip


def route_case(backend, logits, options, top_k):
    options = dict(options)
    if "indices" in options:
        options["indices"] = backend.tensor([options["indices"]], torch.int64)
    if "selection_bias" in options:
        options["selection_bias"] = backend.tensor(options["selection_bias"])
    return backend.route_logits(logits, top_k, **options)


@pytest.mark.parametrize("case", CASES)
def test_known_answer(backend, case):
    logits, options, ids, weights = CASES[case]
    routing = route_case(backend, [logits], options, len(ids))
    assert routing.indices.tolist() == [ids]
    assert routing.weights[0].tolist() == pytest.approx(weights, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize(
    ("case", "slope"),
    [("replay", 0.1966), ("sigmoid_underflow_equal", 0.25), ("sqrt_softplus_underflow", 0.0983)],
)
def test_known_gradient_of_the_first_weight(backend, case, slope):
    values, options, ids, _ = CASES[case]
    logits = backend.tensor([values], torch.bfloat16).requires_grad_()
    route_case(backend, logits, options, len(ids)).weights[0, 0].backward()
    assert logits.grad[0].tolist() == pytest.approx(row(len(values), 0, {ids[0]: slope, ids[1]: -slope}), abs=2e-3)


def test_nan_shows_from_a_dropped_group(backend):
    # The softmax is NaN throughout, so the groups tie and the last is dropped.
    routing = backend.route_logits([row(160, 0, {159: nan})], 6, **GROUPS_OF_20)
    oracle.check_distinct(routing.indices, 160)
    assert routing.weights.isnan().all()


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("variant", ["8_of_60", "qwen3"])
def test_a_diverged_row_harms_only_itself(backend, variant, value):
    logits = backend.problem(variant, 37, given_logits=True).x
    before = backend.route_logits(logits, 8)
    logits[17] = value
    after = backend.route_logits(logits, 8)
    assert after.indices[17].tolist() == list(range(8))
    assert after.weights[17].isnan().all()
    for others in slice(17), slice(18, None):
        assert oracle.same_bits(after.indices[others], before.indices[others])
        assert oracle.same_bits(after.weights[others], before.weights[others])


@pytest.mark.parametrize("variant", ["3_of_3", "8_of_60", "groups_of_20", "biased_257", "8_of_384", "16_of_896"])
def test_tile_padding_never_wins(backend, variant):
    rule, _, biased = VARIANTS[variant]
    logits = backend.tensor([row(rule.experts, -8, {rule.experts - 1: -1})], torch.bfloat16)
    selection_bias = backend.tensor([-2] * rule.experts) if biased else None  # The keys are negative too.
    problem = Problem(replace(rule, renormalize=False), logits, selection_bias=selection_bias, exact=True)
    routing = backend.route_logits(logits, **problem.options, stats=True)
    assert routing.indices[0, 0] == rule.experts - 1
    oracle.check(routing, problem)


@pytest.mark.parametrize(("round_logits", "expert"), [(False, 1), (True, 0)])
def test_logits_stay_in_float32_unless_asked(backend, round_logits, expert):
    x = backend.tensor([row(HIDDEN, 0, {0: 1, 1: 1})], torch.bfloat16)
    weight = backend.tensor([row(HIDDEN, 0, {0: 1}), row(HIDDEN, 0, {0: 1, 1: 2**-9})], torch.bfloat16)
    assert backend.route(x, weight, 1, round_logits=round_logits).indices.tolist() == [[expert]]


def test_the_last_bit_of_a_logit_counts(backend):
    zeros = torch.zeros(128, HIDDEN, dtype=torch.bfloat16, device=backend.device)
    neighbours = backend.tensor([1 + expert * 2**-23 for expert in range(128)])
    assert backend.route(zeros[:1], zeros, 8, neighbours).indices.tolist() == [list(range(127, 119, -1))]


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_no_tokens(backend, shape):
    problem = backend.problem("qwen3", 0)
    routing = backend.route(problem.x.view(*shape, HIDDEN), problem.weight, 8, return_logits=True, stats=True)
    assert routing.weights.shape == routing.indices.shape == (*shape, 8)
    assert routing.logits.shape == routing.dense().shape == (*shape, 128)
    assert routing.counts.tolist() == routing.shares.tolist() == [0] * 128
    assert routing.balance_loss() == routing.z_loss() == 0


def test_only_padding(backend):
    problem = backend.problem("qwen3", 37)
    problem = replace(problem, x=problem.x * nan, mask=backend.tensor([False] * 37, torch.bool))
    routing = backend.run(problem, return_logits=True, stats=True)
    oracle.check(routing, problem)
    assert routing.balance_loss() == routing.z_loss() == 0


@on(*SCHEDULES)
@pytest.mark.filterwarnings("ignore:.*Graph is empty")
def test_no_tokens_launch_nothing(backend):
    def launches(problem):
        backend.run(problem)
        graph, nodes = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
        with torch.cuda.graph(graph):
            backend.run(problem)
        handle = ctypes.c_void_p(graph.raw_cuda_graph())
        assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes)) == 0
        return nodes.value

    assert launches(backend.problem("qwen3", 1)) > 0
    assert launches(backend.problem("qwen3", 0)) == 0


@on_gpu
def test_past_two_to_the_31_elements(backend):
    problem = backend.problem("deepseek_v3", 300_000, hidden=7168)
    routing = backend.run(problem)
    for rows in slice(199), slice(-1031, None):
        oracle.check(routing._replace(weights=routing.weights[rows], indices=routing.indices[rows]), problem.rows(rows))


@on_gpu
@pytest.mark.parametrize("variant", ["qwen3", "deepseek_v3", "qwen3_next"])
def test_more_tiles_than_sms_twice(backend, variant):
    tokens = 2 * 256 * torch.cuda.get_device_properties(backend.device).multi_processor_count + 37
    problems = [backend.problem(variant, tokens, seed=seed) for seed in (1, 2)]
    routings = [backend.run(problem, stats=True) for problem in problems]
    for routing, problem in zip(routings, problems, strict=True):
        oracle.check(routing, problem)


@on_gpu
@pytest.mark.parametrize("tokens", [37, 1031])
def test_side_stream(backend, tokens):
    problem, fresh = (backend.problem("deepseek_v3", tokens, seed=seed) for seed in (1, 2))
    backend.run(problem, stats=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # A kernel on any other stream would run ahead, and read the old tokens.
        problem.x.copy_(fresh.x)
        routing = backend.run(problem, stats=True)
    torch.cuda.synchronize()
    oracle.check(routing, problem)


@on_gpu
@pytest.mark.parametrize(("variant", "tokens"), [("deepseek_v3", 37), ("qwen3_next", 1031)])
def test_cuda_graph_with_new_input(backend, variant, tokens):
    problem = backend.problem(variant, tokens, masked=True)
    backend.run(problem, stats=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routing = backend.run(problem, stats=True)
    for seed in 1, 2, 3:
        fresh = backend.problem(variant, tokens, masked=True, seed=seed)
        for name in "x", "weight", "mask":
            getattr(problem, name).copy_(getattr(fresh, name))
        graph.replay()
        oracle.check(routing, problem)


@on_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_no_host_synchronisation(backend, replay, batch_invariant):
    problem = backend.problem("deepseek_v3", 199, bias=True, masked=True, replay=replay)
    leaves = [problem.x.requires_grad_(), problem.weight.requires_grad_(), problem.bias.requires_grad_()]

    def step():
        routing = backend.run(problem, stats=True, batch_invariant=batch_invariant)
        torch.autograd.grad(routing.weights.square().sum() + routing.balance_loss() + routing.z_loss(), leaves)
        return routing

    step()  # Loading a kernel may synchronise.
    torch.cuda.set_sync_debug_mode("error")
    try:
        routing = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    oracle.check(routing, problem)
