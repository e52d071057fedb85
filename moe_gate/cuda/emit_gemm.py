"""Describes the router's GEMM to the CUTLASS Python interface, which emits it as C++.

This file is never imported. Its text runs in a child process on a cache miss, because importing `cutlass_cppgen`
is slow and writes to the working directory.
"""

import ctypes
from typing import Any

from cutlass_cppgen.backend.gemm_operation import EmitGemmUniversalInstance3x, GemmOperationUniversal
from cutlass_cppgen.backend.library import MathInstruction, TensorDescription, TileDescription
from cutlass_library import DataType, EpilogueScheduleType, KernelScheduleType, LayoutType, OpcodeClass

_SCHEDULES = {
    False: (KernelScheduleType.TmaWarpSpecializedPingpong, EpilogueScheduleType.TmaWarpSpecialized),
    True: (KernelScheduleType.TmaWarpSpecializedCooperative, EpilogueScheduleType.TmaWarpSpecializedCooperative),
}


class _NoArguments(ctypes.Structure):
    """The interface wants its runtime's argument types. We launch the kernel ourselves."""

    _fields_ = ()


class _Epilogue:
    """An epilogue visitor tree of one node, which reads no C and stores no D."""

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


def emit(element: str, tile: list[int], cluster: list[int], cooperative: bool, node: str, subtile: int) -> None:
    """Prints the definition of the type `Gemm`."""
    operand = DataType[element]
    kernel_schedule, epilogue_schedule = _SCHEDULES[cooperative]
    description = TileDescription(
        [size * ctas for size, ctas in zip(tile, cluster, strict=True)],  # the interface takes the cluster's tile
        stages=0,  # as many as fit
        warp_count=[4, 1, 1],
        math_instruction=MathInstruction([64, tile[1], 16], operand, operand, DataType.f32, OpcodeClass.TensorOp),
        cluster_shape=cluster,
        kernel_schedule=kernel_schedule,
        epilogue_schedule=epilogue_schedule,
    )
    operation = GemmOperationUniversal(
        90,
        description,
        A=TensorDescription(operand, LayoutType.RowMajor, 8),
        B=TensorDescription(operand, LayoutType.ColumnMajor, 8),
        C=TensorDescription(DataType.f32, LayoutType.RowMajor, 4),
        epilogue_functor=_Epilogue(node),
    )
    text = EmitGemmUniversalInstance3x().emit(operation)
    # The interface has no way to name the epilogue's subtile.
    print(text.replace("cutlass::epilogue::collective::EpilogueTileAuto", f"Shape<_{tile[0]}, _{subtile}>"))
    print(f"using Gemm = {operation.procedural_name()};")
