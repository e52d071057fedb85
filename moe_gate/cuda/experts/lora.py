"""Launches the adapters' own products, which have the rank on one side. The layer's GEMMs add the others.

    forward    narrow = inputs @ a.T         the GEMM adds narrow @ b.T
    backward   d_narrow = d_outputs @ b      the GEMM adds d_narrow @ a
               d_b = d_outputs.T @ narrow    d_a = d_narrow.T @ inputs

Both passes start by packing the factors, with the scale folded into `b`. The packed copies are not kept in between.
"""

import torch
from torch import Tensor

from moe_gate.cuda.experts import gemm
from moe_gate.cuda.experts.gemm import Factor
from moe_gate.cuda.experts.linear import gemm_like
from moe_gate.cuda.experts.operands import RANK_STEP, Factors, Settings, padded_rank
from moe_gate.cuda.green import usable_sms
from moe_gate.cuda.integers import ceil_div
from moe_gate.cuda.structs import DTYPE_CODES, address, pack
from moe_gate.projection import Layout

_WARP_COLUMNS, _MOST_WARPS = 256, 8  # as in kernels/experts/lora/narrow.cuh
_PIECE_SLACK = 1.5
"""A piece may have this many times a CTA's even share of the rows, so that experts with equal loads are not cut."""
_READS_TOKENS = "up_a", "down_b"
_LEFT_OUT = pack(Factor())


class Adapters:
    """The adapters in one pass. A `side` is "up" or "down", and a `name` is a field of `Factors`."""

    def __init__(
        self, factors: Factors, settings: Settings, like: Tensor, offsets: Tensor, by_token: dict[str, int]
    ) -> None:
        """`by_token` has the kernels' `order` and `top_k`, unless the tokens are rows that are already sorted."""
        self._factors = {name: each for name, each in zip(Factors._fields, factors, strict=True) if each is not None}
        self._scales = {"up_b": settings.up_scale, "down_b": settings.down_scale}
        self._like, self._offsets, self._by_token, self._rows = like, offsets, by_token, settings.rows
        self._experts, self._device = len(offsets), like.get_device()
        self._pieces: dict[str, tuple[Tensor, int]] = {}
        self.packed: dict[str, Tensor] = {}
        for name, factor in self._factors.items():
            _, rank, width = _rank_first(name, factor.shape)
            self.packed[name] = like.new_empty(self._experts, padded_rank(rank), width)
        self._convert("pack_factors", self._factors, {name: (each, 0) for name, each in self.packed.items()})

    def has(self, side: str) -> bool:
        return f"{side}_a" in self.packed

    def split(self, narrow: Tensor) -> dict[str, Tensor]:
        """Each side's narrow rows, from `Saved.narrow`."""
        ranks = {side: self.packed[f"{side}_a"].shape[1] for side in ("up", "down") if self.has(side)}
        return dict(zip(ranks, narrow.split([self._rows * rank for rank in ranks.values()]), strict=True))

    def new_narrow(self, side: str) -> Tensor:
        return self._like.new_empty(self._rows, self.packed[f"{side}_a"].shape[1])

    def step(self, name: str, narrow: Tensor) -> dict[str, int]:
        """The arguments with which a GEMM adds the product of `narrow` and a factor."""
        packed = self.packed[name]
        return {"rank": packed.shape[1], "narrow": narrow.data_ptr(), "factor": packed.data_ptr()}

    def multiply(self, name: str, activations: Tensor, product: Tensor | None, narrow: Tensor | None = None) -> None:
        """Fills `product` from the activations and the factor. With `narrow`, it also sums the factor's gradient."""
        if product is None and narrow is None:
            return
        by_token = self._by_token if name in _READS_TOKENS else {}
        packed, rows = self.packed[name], self._rows
        experts, rank, width = packed.shape
        slabs = ceil_div(width, _MOST_WARPS * _WARP_COLUMNS)
        resident_ctas = usable_sms(self._device) * (_MOST_WARPS // ceil_div(width, slabs * _WARP_COLUMNS))
        piece_rows = min(max(int(_PIECE_SLACK * rows * slabs * rank / RANK_STEP / resident_ctas), 64), rows)
        gradient = slab_products = None
        if narrow is not None:
            gradient = packed.new_empty(experts + ceil_div(rows, piece_rows), rank, width)
            self._pieces[name] = gradient, piece_rows
        if product is not None and slabs > 1:
            slab_products = packed.new_empty(slabs, rows, rank, dtype=torch.float32)
        gemm.bind("narrow", packed.dtype, Layout(experts, rank, width), self._device)(
            activations=activations.data_ptr(),
            offsets=self._offsets.data_ptr(),
            order=by_token.get("order", 0),
            factor=0 if product is None else packed.data_ptr(),
            product=address(product),
            slab_products=address(slab_products),
            narrow=address(narrow),
            gradient=address(gradient),
            rows=rows,
            experts=experts,
            top_k=by_token.get("top_k", 1),
            width=width,
            rank=rank,
            piece_rows=piece_rows,
            slabs=slabs,
        )

    def weigh(self, side: str, narrow: Tensor, weighing: dict[str, int]) -> Tensor:
        """Each narrow row times its slot's weight."""
        result = self.new_narrow(side)
        layout = Layout(self._experts, result.shape[1], result.shape[1])
        gemm.launcher("weigh_rows", gemm_like(result, self._rows, layout))(
            activations=narrow.data_ptr(),
            result=result.data_ptr(),
            offsets=self._offsets.data_ptr(),
            **self._by_token,
            **weighing,
        )
        return result

    def gradients(self) -> dict[str, Tensor]:
        """Those that `multiply` has summed, laid out as their factors are."""
        self.packed.clear()
        gradients = {name: torch.empty_like(self._factors[name]) for name in self._pieces}
        if gradients:
            self._convert("unpack_gradients", gradients, self._pieces)
        return gradients

    def _convert(self, function: str, unpacked: dict[str, Tensor], packed: dict[str, tuple[Tensor, int]]) -> None:
        """`packed` has each tensor with its pieces' most rows, if it is a gradient."""
        arguments = dict.fromkeys(Factors._fields, _LEFT_OUT)
        for name, values in unpacked.items():
            (own, piece_rows), (_, rank, width) = packed[name], _rank_first(name, values.shape)
            strides, dtype, scale = _rank_first(name, values.stride()), values.dtype, self._scales.get(name, 1.0)
            place = values.data_ptr(), own.data_ptr(), *strides
            arguments[name] = pack(Factor._make((*place, rank, width, DTYPE_CODES[dtype], scale, piece_rows)))
        launch = gemm.bind(function, self._like.dtype, Layout(self._experts, 0, 0), self._device)
        launch(**arguments, offsets=self._offsets.data_ptr(), experts=self._experts, rows=self._rows)


def _rank_first(name: str, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """A factor's shape or strides, in the order experts, rank, width."""
    return sizes if name.endswith("_a") else (sizes[0], sizes[2], sizes[1])
