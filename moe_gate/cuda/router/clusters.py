"""Asks the card how many clusters it holds. An H100 lacks some of its SMs, and which ones differs from card to card."""

import ctypes
import functools
from typing import NamedTuple

import torch

from moe_gate.cuda.card import HOPPER, sm_count
from moe_gate.cuda.kernel import Kernel
from moe_gate.cuda.router.options import MAX_CLUSTER, Card
from moe_gate.cuda.structs import Int, Pointer


class ClusterQuery(NamedTuple):
    clusters: Pointer
    size: Int


# A small library of its own, so that the choice of a kernel waits for no kernel.
KERNEL = Kernel("router/clusters.cuh", cluster_query=(ClusterQuery,))


H100 = Card((132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7))
"""A typical one."""


@functools.cache
def measure_card(device: torch.device) -> Card:
    ask, found = KERNEL.bind("cluster_query", KERNEL.build(HOPPER), device.index), ctypes.c_int()
    clusters = [sm_count(device)]
    for size in range(2, MAX_CLUSTER + 1):
        ask(clusters=ctypes.addressof(found), size=size)
        clusters.append(found.value)
    return Card(tuple(clusters))
