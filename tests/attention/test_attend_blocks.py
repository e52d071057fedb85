"""`attend` with `blocks`, against float64."""

import pytest
from attention_cases import on

both = on("torch")


@both
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": 150}], ids=str)
@pytest.mark.parametrize("block_size", [64, 128])
def test_matches_float64(way, mask, block_size):
    q, k, v = way.operands(2, 199, 333)
    options = {"blocks": way.blocks(q, k, 3, 333 // block_size + 1), "block_size": block_size, **mask}
    way.check(q, k, v, **options)
    way.check_gradients(q, k, v, with_lse=True, **options)
    way.check_gradients(q, k, v, with_lse=True, sinks=way.sinks(4), **options)
