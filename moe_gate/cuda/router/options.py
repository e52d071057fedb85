"""What a schedule is chosen from: a card, a problem, and the ways to cut a problem's work."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from moe_gate.cuda.integers import ceil_div, round_up
from moe_gate.cuda.structs import Int
from moe_gate.rule import Rule

STEP = 64
"""Hidden elements that a kernel takes at a time: one 128-byte line of each row."""
TERMS = 3
"""The bfloat16 values that sum to a float32."""
MAX_CLUSTER = 16
TMA_TILE_EXPERTS = 64
"""The decode kernel's tiles of this many experts come by TMA."""
TILED_EXPERTS = 128
"""The experts of a tile of the tiled kernel."""
SHARED_BYTES = 227 * 1024
HALF_SHARED_BYTES = 112 * 1024
"""What a CTA may use if another is to fit its SM."""


class Card(NamedTuple):
    clusters: tuple[int, ...]
    """How many clusters of 1, 2, ... 16 CTAs are resident at once, a CTA to an SM."""
    bandwidth: float = 3_352_320
    """The memory's peak, in bytes per microsecond. The default is an H100's."""

    def resident(self, cluster: int = 1) -> int:
        return self.clusters[cluster - 1] * cluster


class Problem(NamedTuple):
    """What a schedule depends on.

    Training is left out, so that both passes of a checkpoint sum in one order and choose the same experts.
    """

    rule: Rule
    tokens: int
    hidden: int
    batch_invariant: bool = False
    replay: bool = False
    float32_weight: bool = False

    @property
    def steps(self) -> int:
        return ceil_div(self.hidden, STEP)

    @property
    def terms(self) -> int:
        """Products that the tensor cores compute for each weight."""
        return TERMS if self.float32_weight else 1

    @property
    def weight_lines(self) -> int:
        """The lines of 128 bytes that one expert's weights take in a step."""
        return 2 if self.float32_weight else 1


class Tiling(NamedTuple):
    """The persistent kernel's CTA tile, and its cluster of `across` tiles of tokens by `parts` of the experts."""

    tokens: int
    experts: int
    across: int
    parts: int
    lanes: int = 4
    """The threads that share a row. Four hold two rows between them, and one alone holds one."""
    depth: int = STEP
    """The hidden elements of a stage."""
    stages: int = 0
    """0 leaves it to CUTLASS to take as many as fit."""

    @property
    def threads(self) -> int:
        """How many threads run the epilogue."""
        return self.tokens * (1 if self.lanes == 1 else 2)

    @property
    def cooperative(self) -> bool:
        return self.tokens == 128


class Residency(NamedTuple):
    ctas: Int


@dataclass(frozen=True)
class Persistent:
    """Large batches on Hopper, and all on Blackwell: kernels/router/persistent.cuh and blackwell.cuh."""

    kind: ClassVar[str] = "persistent"
    tiling: Tiling
    ctas: int

    def tiles(self, tokens: int, experts: int) -> int:
        return round_up(ceil_div(tokens, self.tiling.tokens), self.tiling.across) * self.tiling.parts


@dataclass(frozen=True)
class _Grid:
    """A CTA for each tile of tokens, tile of experts and slice of the hidden dimension."""

    tile_tokens: int
    tile_experts: int
    splits: int

    def per_tile_of_tokens(self, experts: int) -> int:
        return self.splits * ceil_div(experts, self.tile_experts)

    def tiles(self, tokens: int, experts: int) -> int:
        return ceil_div(tokens, self.tile_tokens) * self.per_tile_of_tokens(experts)


@dataclass(frozen=True)
class Split(_Grid):
    """Middle batches: kernels/router/split.cuh. A tile of tokens is one cluster's."""

    kind: ClassVar[str] = "split"
    stages: int
    warps: int
    packed: bool


@dataclass(frozen=True)
class Tiled(_Grid):
    """Wide gates: kernels/router/tiled.cuh. Up to `ctas` CTAs take the tiles in turn, and a second kernel selects."""

    kind: ClassVar[str] = "tiled"
    stages: int
    ctas: int
    team: bool = False
    """The second kernel has a CTA for each token, and all its warps route it together."""

    @property
    def records(self) -> int:
        """The most CTAs of the second kernel in training, where four fit an SM."""
        return 4 * self.ctas

    def workspace(self, tokens: int, experts: int) -> int:
        """How many floats the partial logits take."""
        return tokens * self.splits * round_up(experts, 32)


@dataclass(frozen=True)
class Decode(_Grid):
    """Small batches, as in decoding: kernels/router/decode.cuh."""

    kind: ClassVar[str] = "decode"
    stages: int
    selectors: int
    team: bool = False
    """There is a selector for each token, and all its warps route it together."""

    @property
    def is_gemv(self) -> bool:
        return self.tile_tokens == 1

    @property
    def by_tma(self) -> bool:
        return self.tile_experts == TMA_TILE_EXPERTS

    def per_tile_of_tokens(self, experts: int) -> int:
        """The tiles cover the padding of the workspace's rows too."""
        return super().per_tile_of_tokens(round_up(experts, 8))

    def workspace(self, tokens: int, experts: int) -> int:
        """How many floats the partial logits take."""
        return tokens * self.splits * round_up(experts, 8)


@dataclass(frozen=True)
class Unfused:
    """cuBLAS, and then kernels/router/select.cuh. It also stands for that kernel alone, on given logits."""

    kind: ClassVar[str] = "select"


Option = Persistent | Split | Tiled | Decode | Unfused


def math_warps(tile_experts: int) -> int:
    """The split kernel's warps that multiply. In the widest tile, each takes twice as many experts."""
    return tile_experts // (32 if tile_experts == 256 else 16)


def packed_rows(experts: int) -> int:
    """Tokens that a warp of the split kernel selects for at once, when packed: `lanes_for(experts, 32)`."""
    return 4 if experts <= 256 else 2 if experts <= 512 else 1
