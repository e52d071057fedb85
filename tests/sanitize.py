"""Launches every kernel on small, awkward shapes, for compute-sanitizer to watch. `make sanitize` runs it.

It calls no 16-bit cuBLAS GEMM, in which racecheck crashes.
"""

import functools

import oracle
import torch
from expert_cases import DENSE_TILINGS, QUANTIZED_TILINGS, as_on_other_cards, make_layer, tiled, with_adapters
from layers import GPU
from problems import make_problem
from quantized_cases import quantized_layer

import moe_gate
from moe_gate.cuda import force_schedule
from moe_gate.cuda.attention.schedule import SCHEDULERS, deterministic_algorithms, force_attention_schedule
from moe_gate.cuda.experts.swiglu import swiglu
from moe_gate.cuda.router import Call, Forward, invariant, schedule, terms
from moe_gate.cuda.router.clusters import measure_card
from moe_gate.cuda.router.options import Decode, Split, Tiled
from moe_gate.ops.attention.heads import arrange_heads
from moe_gate.ops.router.verbs import route_by_rule
from moe_gate.options import RouterOptions

CUDA = torch.device("cuda")
BF16 = {"device": CUDA, "dtype": torch.bfloat16}

for variant in "8_of_60", "deepseek_v3", "qwen3_next":
    p = make_problem(CUDA, variant, 141, hidden=520, integers=True, masked=True)
    for kind in "decode", "split", "tiled", "persistent":
        with force_schedule(kind):
            for weight, stats in (p.weight, False), (p.weight, True), (p.weight.float(), True):
                oracle.check(moe_gate.route(p.x, weight, stats=stats, backend="cutlass", **p.options), p)
    terms.split(p.weight.float(), marked=True)
    invariant.product(p.x, p.weight)
    p = make_problem(CUDA, variant, 141, integers=True, masked=True, given_logits=True)
    routing = moe_gate.select(p.x.requires_grad_(), stats=True, backend="cutlass", **p.options)
    (routing.weights.square().sum() + routing.balance_loss() + routing.z_loss()).backward()
    torch.cuda.synchronize()
    print("route and select:", variant, flush=True)

p = make_problem(CUDA, "kimi_k2", 141, hidden=520, integers=True, masked=True)
for kind in "decode", "split", "tiled", "persistent":
    with force_schedule(kind):
        options = RouterOptions(backend="cutlass", histogram=True)
        routing = route_by_rule(p.x, p.weight, None, p.rule, p.selection_bias, p.mask, options=options)
        assert (routing.histogram.sum(1) == p.mask.sum()).all()
print("the histogram", flush=True)

# Schedules that those shapes may not get: the largest tiles of a cluster, tiles by TMA, teams, ping-pong and one token.
p = make_problem(CUDA, "qwen3_next", 141, hidden=520)
call = Call(p.rule, p.x.dtype, p.x.dtype, 520, p.x.device)
forward, options = Forward(call), list(schedule.candidates(call.problem(141), measure_card(call.device)))
for option in (
    next(each for each in options if isinstance(each, Split) and each.tile_experts == 256 and each.splits > 1),
    next(each for each in options if isinstance(each, Decode) and each.by_tma and each.splits == 4),
    *(next(each for each in options if isinstance(each, kind) and each.team) for kind in (Decode, Tiled)),
    Split(200, 192, splits=1, stages=4, warps=16, packed=True),
    Tiled(136, 128, splits=2, stages=3, ctas=5),
    Decode(1, 4, splits=2, stages=1, selectors=1),
):
    part = p.rows(slice(1)) if option.tile_tokens == 1 else p
    forward.use(option, part.x.shape)
    oracle.check(moe_gate.Routing(*forward(part.x, p.weight, None, None, None, None)[:2], p.rule.experts), part)
print("other schedules", flush=True)

for tokens in 37, 199, 1031:  # One for each way to sort.
    logits, mask = torch.randn(tokens, 128, device=CUDA, requires_grad=True), torch.arange(tokens, device=CUDA) % 5 > 0
    routing = moe_gate.select(logits, 8, mask=mask, backend="torch")
    rows, plan = moe_gate.dispatch(torch.randn(tokens, 64, **BF16, requires_grad=True), routing, backend="cutlass")
    swiglu(rows.detach(), plan.offsets, swiglu(rows.detach(), plan.offsets))
    moe_gate.combine(rows, plan, backend="cutlass").sum().backward()
torch.cuda.synchronize()
print("dispatch, SwiGLU and combine", flush=True)

offsets = torch.tensor([0, 1, 1, 12, 15], device=CUDA).int()


def products():
    for weight in torch.randn(5, 200, 584, **BF16), torch.randn(5, 584, 200, **BF16).mT:
        rows = torch.randn(17, 584, **BF16, requires_grad=True)
        moe_gate.grouped_linear(rows, offsets, weight.requires_grad_(), backend="cutlass").sum().backward()


def layer(tokens, experts, **options):
    make_layer(GPU, GPU.routing(tokens, 3, experts, keep=0.8), **options).run("cutlass").sum().backward()


with as_on_other_cards():
    products()
    layer(5, 16)
for head_dim in 6, 64:
    rows, table = torch.randn(18, 2, head_dim, **BF16, requires_grad=True), torch.randn(3, head_dim, **BF16)
    arrange_heads(rows, table, table, torch.randperm(18, device=CUDA).int().view(6, 3), offsets, False).sum().backward()
torch.cuda.synchronize()
print("few rows and heads", flush=True)

products()
gpt_oss = moe_gate.Activation(alpha=1.702, limit=7.0, shift=1.0, interleaved=True)
for tiling in DENSE_TILINGS:
    with tiled(tiling):
        layer(5, 4)  # The GEMM sorts so few slots itself.
        layer(141, 2, intermediate=136, activation=gpt_oss, bias=True, transposed=True)
layer(400, 2, intermediate=4104)  # The tokens are copied to their rows first.
layer(37, 5, activation="gelu", bias=True, weigh_inputs=True)
for _ in range(2):  # A repeated call without gradients has launches of its own.
    make_layer(GPU, GPU.routing(5, 3, 4), trained=()).run("cutlass")
torch.cuda.synchronize()
print("the grouped GEMMs", flush=True)

for name in "fp8", "mxfp4", "int4":
    for tiling in QUANTIZED_TILINGS:
        with tiled(tiling):
            quantized_layer(GPU, GPU.routing(5, 3, 4, keep=0.8), name, 96, 160).run("cutlass").sum().backward()
            routing = GPU.routing(141, 3, 2, keep=0.8)
            quantized_layer(GPU, routing, name, 672, 544, activation=gpt_oss, bias=True).run("cutlass").sum().backward()
    for options in {}, {"activation": gpt_oss, "bias": True}:  # The decode kernels.
        quantized_layer(GPU, GPU.routing(2, 3, 24, keep=0.8), name, 1184, 96, trained=(), **options).run("cutlass")
make_layer(GPU, GPU.routing(1, 3, 4), 520, 136, trained=()).run("cutlass")
torch.cuda.synchronize()
print("the quantised GEMMs", flush=True)

routing = GPU.routing(141, 3, 3, keep=0.8)
for plain, ranks in (
    (make_layer(GPU, routing, 2056, 40), (3, 20)),
    (make_layer(GPU, GPU.routing(5, 3, 4), activation="situglu", transposed=True), (80, 16)),
    (quantized_layer(GPU, routing, "mxfp4", activation=gpt_oss, bias=True), (16, 5)),
):
    with_adapters(GPU, plain, *ranks, like_peft=True).run("cutlass").sum().backward()
torch.cuda.synchronize()
print("adapters", flush=True)

for head_dim, value_dim in (64, 64), (128, 128), (192, 128), (256, 256):
    shapes = (199, 4, head_dim), (333, 2, head_dim), (333, 2, value_dim)
    q, k, v = (torch.randn(2, *shape, **BF16, requires_grad=True) for shape in shapes)
    attend = functools.partial(moe_gate.attend, backend="cutlass", sinks=torch.randn(4, device=CUDA))
    for scheduler in SCHEDULERS[:3]:  # Packed sequences take the fourth.
        with force_attention_schedule(scheduler):
            out = attend(q, k, v, causal=True)
    out.sum().backward()
    with force_attention_schedule(splits=2):
        attend(q[:, :1], k, v, seqused_k=torch.tensor([48, 300], device=CUDA)).sum().backward()
    ends = torch.tensor([0, 0, 5, 398], device=CUDA)
    out = attend(*(each.flatten(0, 1) for each in (q, k, v)), cu_seqlens_q=ends, cu_seqlens_k=ends, window=150)
    with deterministic_algorithms():
        out.sum().backward()
torch.cuda.synchronize()
print("attend and its gradients", flush=True)

q, k, ends = torch.randn(2, 199, 6, 128, **BF16), torch.randn(2, 1031, 2, 128, **BF16), torch.tensor([0, 0, 5, 398])
for pool, local_blocks in ("max", 0), ("mean", 2):
    choose = functools.partial(moe_gate.route_blocks, top_k=4, local_blocks=local_blocks, pool=pool, backend="cutlass")
    choose(q.repeat(12, 1, 1, 1), k.repeat(12, 1, 1, 1))  # More tiles than SMs.
    choose(q[:, :1], k, seqused_k=torch.tensor([48, 1031], device=CUDA))
    choose(q.flatten(0, 1), k.flatten(0, 1), cu_seqlens_q=ends.cuda(), cu_seqlens_k=5 * ends.cuda())
torch.cuda.synchronize()
print("route_blocks", flush=True)

for head_dim, block_size in (64, 64), (64, 128), (128, 64), (120, 128):
    shapes = (199, 6, head_dim), (333, 2, head_dim), (333, 2, head_dim)
    q, k, v = (torch.randn(2, *shape, **BF16, requires_grad=True) for shape in shapes)
    ids = torch.randint(-2, 8, (2, 199, 2, 3), device=CUDA)
    attend = functools.partial(moe_gate.attend, backend="cutlass", causal=True, block_size=block_size)
    attend(q[:, :1], k, v, blocks=ids[:, :1], seqused_k=torch.tensor([48, 300], device=CUDA)).sum().backward()
    ends, (q, k, v, ids) = torch.tensor([0, 0, 5, 398], device=CUDA), (each.flatten(0, 1) for each in (q, k, v, ids))
    out = attend(q, k, v, blocks=ids, cu_seqlens_q=ends, cu_seqlens_k=ends, sinks=torch.randn(6, device=CUDA))
    with deterministic_algorithms():
        out.sum().backward()
torch.cuda.synchronize()
print("attend over blocks", flush=True)
