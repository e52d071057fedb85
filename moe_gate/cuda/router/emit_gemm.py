"""Describes the router's GEMM to the CUTLASS Python interface, which emits it as C++.

This file is never imported. Its text runs in a child process on a cache miss, because importing `cutlass_cppgen`
is slow and writes to the working directory.
"""

import ctypes
import sys
from typing import Any

# The interface imports PyTorch if it can, which takes longer than all else here.
sys.modules["torch"] = None  # type: ignore[assignment]

from cutlass_cppgen.backend.gemm_operation import EmitGemmUniversalInstance3x, GemmOperationUniversal
from cutlass_cppgen.backend.library import MathInstruction, TensorDescription, TileDescription
from cutlass_library import DataType, EpilogueScheduleType, KernelScheduleType, LayoutType, OpcodeClass

_SCHEDULES = {
    "pingpong": (90, KernelScheduleType.TmaWarpSpecializedPingpong, EpilogueScheduleType.TmaWarpSpecialized),
    "cooperative": (
        90,
        KernelScheduleType.TmaWarpSpecializedCooperative,
        EpilogueScheduleType.TmaWarpSpecializedCooperative,
    ),
    "blackwell": (100, KernelScheduleType.TmaWarpSpecialized1SmSm100, EpilogueScheduleType.TmaWarpSpecialized1Sm),
}


class _NoArguments(ctypes.Structure):
    """The interface wants its runtime's argument types. We launch the kernel ourselves."""

    _fields_ = ()


class _Epilogue:
    """An epilogue visitor tree of one node, which reads no C and writes no D."""

    visitor = True
    element_output = element_epilogue = DataType.f32
    epilogue_type = arg_c_type = arg_d_type = _NoArguments

    def __init__(self, node: str) -> None:
        self.node = node

    def emit(self, _: Any) -> tuple[str, str]:
        declarations = "".join(
            f"using Element{m} = void;\nusing Stride{m} = cutlass::layout::RowMajor;\n" for m in "CD"
        )
        return self.node, declarations


def emit(element: str, tile: list[int], cluster: list[int], stages: int, schedule: str, node: str) -> None:
    """Prints the definition of the type `Gemm`."""
    operand = DataType[element]
    arch, kernel_schedule, epilogue_schedule = _SCHEDULES[schedule]
    instruction = [64 if arch == 90 else tile[0], tile[1], 16]
    description = TileDescription(
        [size * ctas for size, ctas in zip(tile, cluster, strict=True)],  # the interface takes the cluster's tile
        stages=stages,
        warp_count=[4, 1, 1],
        math_instruction=MathInstruction(instruction, operand, operand, DataType.f32, OpcodeClass.TensorOp),
        cluster_shape=cluster,
        kernel_schedule=kernel_schedule,
        epilogue_schedule=epilogue_schedule,
    )
    operation = GemmOperationUniversal(
        arch,
        description,
        A=TensorDescription(operand, LayoutType.RowMajor, 8),
        B=TensorDescription(operand, LayoutType.ColumnMajor, 8),
        C=TensorDescription(operand, LayoutType.RowMajor, 8),  # only its alignment is used, for D too
        epilogue_functor=_Epilogue(node),
    )
    print(EmitGemmUniversalInstance3x().emit(operation))
    print(f"using Gemm = {operation.procedural_name()};")
