"""Times the ways to schedule the router behind a norm. `least_squares.py` fits the cost model to the timings."""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from moe_gate import jit
from moe_gate.bench.routers import Inputs
from moe_gate.bench.sweep import Method, random_inputs
from moe_gate.bench.timing import BehindNorm
from moe_gate.cuda.router import Call, Forward, builds
from moe_gate.cuda.router.clusters import measure_card
from moe_gate.cuda.router.cost import microseconds
from moe_gate.cuda.router.options import Card, Option, Problem
from moe_gate.cuda.router.schedule import bucket, candidates
from moe_gate.ops.router.linear import logits_of
from moe_gate.presets import PRESETS, Preset
from moe_gate.rule import Rule

Shape = tuple[Preset, int]
"""A gate and a token count."""

TOKENS = 1, 16, 128, 1024, 4096, 16384, 65536
# Each rule needs its own builds, so random shapes draw from a few: the presets', and these, which no model has.
_RULES = Preset(1, Rule(160, 16)), Preset(1, Rule(640, 6)), Preset(1, Rule(1024, 32, "sigmoid"), selection_bias=True)

_INPUT_BYTES = 2**29
_MOST_LAYERS = 16
_REPLAYS = 5


class Timing(NamedTuple):
    problem: Problem
    option: Option
    microseconds: float

    def as_json(self) -> dict[str, Any]:
        problem = self.problem._asdict() | {"rule": dataclasses.asdict(self.problem.rule)}
        option = {"kind": self.option.kind} | dataclasses.asdict(self.option)
        return {"problem": problem, "option": option, "microseconds": self.microseconds}


def preset_shapes() -> list[Shape]:
    return [(gate, tokens) for gate in PRESETS.values() for tokens in TOKENS]


def random_shapes(count: int, seed: int = 0) -> list[Shape]:
    """Hidden sizes from 1,024 to 8,192, and token counts up to 32,768 that are even in their logarithm."""
    draw, gates = random.Random(seed), [*PRESETS.values(), *_RULES]
    return [
        (dataclasses.replace(gate, hidden_size=256 * draw.randint(4, 32)), bucket(round(2 ** draw.uniform(0, 15))))
        for gate in draw.choices(gates, k=count)
    ]


def measure_schedules(shapes: Sequence[Shape], method: Method, options: int) -> Iterator[list[Timing]]:
    """For each shape, the timings of about this many options."""
    calls = [Call.of_preset(gate, method.dtype, method.device, method.weight_dtype) for gate, _ in shapes]
    jit.build(list(dict.fromkeys(build for call in calls for build in builds(call))))
    for (gate, tokens), call in zip(shapes, calls, strict=True):
        layers = max(2, min(_MOST_LAYERS, _INPUT_BYTES // (2 * gate.hidden_size * (tokens + gate.rule.experts))))
        inputs = [random_inputs(gate, tokens, method) for _ in range(layers)]
        forward, norm, problem = Forward(call), BehindNorm([each.x for each in inputs], _REPLAYS), call.problem(tokens)
        timings = []
        for option in _promising(problem, measure_card(method.device), options):
            forward.use(option, inputs[0].x.shape)
            timings.append(Timing(problem, option, norm.time([partial(_route, forward, each) for each in inputs])))
        yield timings


def _route(forward: Forward, inputs: Inputs, x: torch.Tensor) -> None:
    forward(x, inputs.weight, inputs.bias, inputs.selection_bias, None, None, logits_of)


def _promising(problem: Problem, card: Card, count: int) -> list[Option]:
    """Those that today's model likes best, the best of each kind, and a draw from the rest within twice the best."""
    estimates = {option: microseconds(option, problem, card) for option in candidates(problem, card)}
    ranked = sorted(estimates, key=estimates.__getitem__)
    near = [option for option in ranked if estimates[option] < 2 * estimates[ranked[0]]]
    best, rest = near[: count // 2], near[count // 2 :]
    of_each_kind = {option.kind: option for option in reversed(near)}.values()
    return list(dict.fromkeys([*best, *of_each_kind, *random.Random(0).sample(rest, min(len(rest), count // 2))]))
