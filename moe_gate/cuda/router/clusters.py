"""Asks the card how many clusters it holds, and how fast its memory is.

An H100 lacks some of its SMs, and which ones differs from card to card.
"""

import ctypes
import functools
from typing import NamedTuple

import torch

from moe_gate.cuda.card import HOPPER
from moe_gate.cuda.green import GreenContext, green_context, usable_sms
from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.router.options import MAX_CLUSTER, Card
from moe_gate.cuda.structs import Int, Pointer
from moe_gate.jit import driver


class ClusterQuery(NamedTuple):
    clusters: Pointer
    size: Int


# A small library of its own, so that the choice of a kernel waits for no kernel.
KERNEL = Kernel("router/clusters.cuh", cluster_query=(ClusterQuery,))


H100 = Card((132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7))
"""A typical one."""

_PORTABLE_CLUSTER = 8
_MEMORY_KILOHERTZ, _MEMORY_BUS_BITS = 36, 37  # of the driver's `CUdevice_attribute`


def measure_card(device: torch.device) -> Card:
    """The clusters that fit the SMs of the device's current stream."""
    return _measure(device.index, green_context(device.index))


@functools.lru_cache(maxsize=256)
def _measure(device: int, green: GreenContext | None) -> Card:
    ask, found = KERNEL.bind("cluster_query", KERNEL.build(HOPPER), device), ctypes.c_int()
    # A green context takes larger clusters only if it was split for them, which PyTorch's are not.
    largest, sms = _PORTABLE_CLUSTER if green else MAX_CLUSTER, usable_sms(device)
    clusters = [sms] + [0] * (MAX_CLUSTER - 1)
    for size in range(2, min(largest, sms) + 1):
        ask(clusters=ctypes.addressof(found), size=size)
        clusters[size - 1] = min(found.value, sms // size)
    return Card(tuple(clusters), _bandwidth(device) or H100.bandwidth)


def _bandwidth(device: int) -> float:
    """Bytes per microsecond, at two transfers to a clock. It is 0 if the driver does not say."""
    kilohertz, bits = ctypes.c_int(), ctypes.c_int()
    if get_attribute := driver.function("cuDeviceGetAttribute"):
        get_attribute(ctypes.byref(kilohertz), _MEMORY_KILOHERTZ, device)
        get_attribute(ctypes.byref(bits), _MEMORY_BUS_BITS, device)
    return 2 * kilohertz.value / 1000 * bits.value / 8
