"""Times the ways to schedule the router behind a norm. `least_squares.py` fits the cost model to the timings."""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import torch

from moe_gate import jit
from moe_gate.bench.routers import Inputs
from moe_gate.bench.sweep import Method, random_inputs
from moe_gate.bench.timing import BehindNorm
from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.router import Call, Forward, source
from moe_gate.cuda.router.clusters import measure_card
from moe_gate.cuda.router.cost import microseconds
from moe_gate.cuda.router.options import Card, Option, Problem, Tiling, Unfused
from moe_gate.cuda.router.schedule import bucket, candidates
from moe_gate.ops.router.linear import logits_of
from moe_gate.presets import PRESETS, Preset
from moe_gate.rule import Rule

# Each rule needs its own builds, so random shapes draw from a few: the presets', and three that no model has.
GATES = PRESETS | {
    "16-of-160": Preset(5120, Rule(160, 16)),
    "6-of-640": Preset(3072, Rule(640, 6)),
    "32-of-1024": Preset(4096, Rule(1024, 32, "sigmoid"), selection_bias=True),
}
TOKENS = 1, 16, 128, 1024, 4096, 16384, 65536

_INPUT_BYTES = 2**28
_MOST_LAYERS = 16
_REPLAYS = 5
_OPTIONS = {option.__name__: option for option in get_args(Option)}


class Shape(NamedTuple):
    gate: Preset
    tokens: int
    weight_dtype: torch.dtype
    left_out: bool = False

    def call(self, device: torch.device) -> Call:
        return Call.of_preset(self.gate, torch.bfloat16, device, self.weight_dtype)


class Race(NamedTuple):
    """The microseconds of a problem's options. cuBLAS is always timed, even where the schedule cannot choose it."""

    problem: Problem
    card: Card
    times: dict[Option, float]
    left_out: bool = False
    """Of the fit, to test it."""

    def as_json(self) -> dict[str, Any]:
        problem = self.problem._asdict() | {"rule": dataclasses.asdict(self.problem.rule)}
        times = [(type(option).__name__, dataclasses.asdict(option), time) for option, time in self.times.items()]
        return {"problem": problem, "card": self.card, "times": times, "left_out": self.left_out}

    @classmethod
    def from_json(cls, race: dict[str, Any]) -> "Race":
        def option(name: str, fields: dict[str, Any]) -> Option:
            return _OPTIONS[name](**fields | ({"tiling": Tiling(*fields["tiling"])} if "tiling" in fields else {}))

        problem = Problem(**race["problem"] | {"rule": Rule(**race["problem"]["rule"])})
        (clusters, bandwidth), times = race["card"], {option(name, fields): t for name, fields, t in race["times"]}
        return cls(problem, Card(tuple(clusters), bandwidth), times, race["left_out"])


def draw_shapes(gates: Sequence[tuple[Preset, torch.dtype]], count: int, seed: int) -> list[Shape]:
    """Each gate at `TOKENS`, and then `count` random shapes, of which every third is left out of the fit.

    Half keep their gate's hidden size, and the others' run from 1,024 to 8,192. Their token counts run up to 65,536,
    and half are at least 128.
    """
    draw = random.Random(seed)
    shapes = [Shape(gate, tokens, dtype) for gate, dtype in gates for tokens in TOKENS]
    for number, (gate, dtype) in enumerate(draw.choices(gates, k=count)):
        resized = dataclasses.replace(gate, hidden_size=draw.choice([gate.hidden_size, 256 * draw.randint(4, 32)]))
        tokens = round(2 ** draw.uniform(draw.choice([0, 7]), 16))
        shapes.append(Shape(resized, tokens, dtype, left_out=number % 3 == 2))
    return shapes


def run_races(shapes: Sequence[Shape], device: torch.device, options: int) -> Iterator[Race]:
    """For each shape, times about this many options."""
    launchers = {shape.call(device)._replace(width=1024): {} for shape in shapes}  # Any hidden size has the same.
    jit.build([build for call in launchers for build in (*source.builds(call), source.select(call, HOPPER))])
    for shape in shapes:
        gate, tokens, method = shape.gate, shape.tokens, Method(device, weight_dtype=shape.weight_dtype)
        layers = max(2, min(_MOST_LAYERS, _INPUT_BYTES // (2 * gate.hidden_size * (tokens + gate.rule.experts))))
        inputs = [random_inputs(gate, tokens, method) for _ in range(layers)]
        forward, norm = Forward(shape.call(device)), BehindNorm([each.x for each in inputs], _REPLAYS)
        forward._launchers = launchers[forward.call._replace(width=1024)]
        race = Race(forward.call.problem(bucket(tokens)), measure_card(device), {}, shape.left_out)
        for option in _promising(race.problem, race.card, options):
            forward.use(option, inputs[0].x.shape)
            race.times[option] = norm.time([partial(_route, forward, each) for each in inputs])
        yield race


def _route(forward: Forward, inputs: Inputs, x: torch.Tensor) -> None:
    forward(x, inputs.weight, inputs.bias, inputs.selection_bias, None, None, logits_of)


def _promising(problem: Problem, card: Card, count: int) -> list[Option]:
    """Those that today's model likes best, the best of each kind, cuBLAS, and a draw from the next best."""
    estimates = {option: microseconds(option, problem, card) for option in candidates(problem, card)}
    ranked = sorted(estimates, key=estimates.__getitem__)
    near = [option for option in ranked if estimates[option] < 1.4 * estimates[ranked[0]]]
    few = max(1, count // 3)
    best, rest = near[:few], near[few : 5 * count]
    of_each_kind = [each for kind in _OPTIONS.values() for each in [o for o in near if isinstance(o, kind)][:few]]
    drawn = random.Random(0).sample(rest, min(len(rest), few))
    return list(dict.fromkeys([*best, *of_each_kind, Unfused(), *drawn]))
