import ctypes
import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_gate import jit
from moe_gate.cuda.attention.schedule import SCHEDULERS, Problem, choose, choose_backward

H100 = 132, 50 * 2**20


@pytest.fixture(scope="module")
def visit():
    source = Path(__file__).with_name("schedulers.cu").read_text()
    (library,) = jit.load([jit.Build("the schedulers on the host", source, "sm_90a")])

    def visit(scheduler, rows, columns, splits, expected, *, section=1, resident=132, places=(), counted=True):
        """Checks that the tiles are those expected, each once, and returns them in the order of their taking."""
        tiles, counters = torch.empty(len(expected) + 1, 3, dtype=torch.int32), (ctypes.c_uint * 2)()
        count = library.run(
            (*SCHEDULERS, "padded").index(scheduler), rows, columns, splits, section, resident,
            (ctypes.c_int * len(places))(*places), len(places), counters if counted else None,
            ctypes.c_void_p(tiles.data_ptr()), len(tiles),
        )  # fmt: skip
        taken = list(map(tuple, tiles[:count].tolist()))
        assert sorted(taken) == expected
        assert list(counters) == [0, 0]
        return taken

    return visit


def grid(*sizes):
    return list(itertools.product(*map(range, sizes)))


def check_ragged(visit, lengths, rows, splits, **options):
    expected = [
        (segment * rows + row, column, split)
        for segment, length in enumerate(lengths)
        for row, column, split in grid(rows, -(-length // 128), splits)
    ]
    places = list(itertools.accumulate(lengths))[:-1]
    for scheduler in "ragged", "padded":
        visit(scheduler, rows, sum(lengths), splits, expected, places=places, **options)


@pytest.mark.compile
@pytest.mark.parametrize("scheduler", SCHEDULERS[:3])
@pytest.mark.parametrize("keys", [0, 65_536, 65_537, 2**23])
def test_long_sequences(visit, scheduler, keys):
    schedule = choose(Problem(1, 1000, keys, 3, 3, 128, 128, False, True, None, False), *H100)
    sizes = (3, -(-keys // 128), 1) if keys else (0, 1, 1)  # An empty grid has no rows: columns are a divisor.
    visit(scheduler, *sizes, grid(*sizes), section=schedule.section_rows)


@pytest.mark.compile
@pytest.mark.parametrize("scheduler", SCHEDULERS[:3])
@given(sizes=st.tuples(*[st.integers(1, 12)] * 3), section=st.integers(1, 14), resident=st.integers(1, 140))
def test_any_grid(visit, scheduler, sizes, section, resident):
    for counted in True, False:
        visit(scheduler, *sizes, grid(*sizes), section=section, resident=resident, counted=counted)


@pytest.mark.compile
def test_longest_first_goes_by_sections_and_then_by_falling_column(visit):
    taken = visit("longest_first", 3, 2, 1, grid(3, 2, 1), section=2)
    assert [tile[:2] for tile in taken] == [(0, 1), (0, 0), (1, 1), (2, 1), (1, 0), (2, 0)]


@pytest.mark.compile
@pytest.mark.parametrize("sequences", [31, 32, 33, 256])
@pytest.mark.parametrize("every", [1, 2, 31, 32, 33, 100])
def test_runs_of_empty_sequences(visit, sequences, every):
    check_ragged(visit, [0 if (i + 1) % every else 1 + 97 * i % 700 for i in range(sequences)], 3, 2)


@pytest.mark.compile
@pytest.mark.parametrize("after", [0, 200])
@pytest.mark.parametrize("empty", [31, 32, 64, 5000])
def test_a_tail_of_empty_sequences(visit, empty, after):
    check_ragged(visit, [0, 300, 5, *[0] * empty, after], 3, 1, resident=4)


@pytest.mark.compile
@given(
    lengths=st.lists(st.sampled_from([0, 0, 0, 1, 128, 129, 1000]), min_size=1, max_size=100),
    rows=st.integers(1, 5),
    splits=st.integers(1, 3),
    resident=st.integers(1, 140),
    counted=st.booleans(),
)
def test_any_lengths(visit, lengths, rows, splits, resident, counted):
    check_ragged(visit, lengths, rows, splits, resident=resident, counted=counted)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (Problem(4, 4096, 4096, 32, 16, 128, 128, False, False, None, False), ("static", 2, 1)),
        (Problem(4, 4096, 4096, 32, 8, 64, 64, False, True, None, False), ("longest_first", 4, 1)),
        (Problem(8, 1, 32768, 32, 16, 128, 128, False, True, None, True), ("single", 2, 1)),
        (Problem(1, 1, 32768, 32, 8, 128, 128, False, True, None, True), ("single", 4, 16)),
        (Problem(64, 32768, 32768, 16, 16, 128, 128, True, True, None, False), ("ragged", 1, 1)),
    ],
)
def test_the_problem_chooses_scheduler_pack_and_splits(problem, expected):
    assert choose(problem, *H100)[:3] == expected


@pytest.mark.parametrize(("batch", "key_heads", "pack"), [(4, 8, 4), (1, 1, 2), (1, 32, 1)])
def test_a_backward_tile_takes_fewer_heads_where_tiles_are_few(batch, key_heads, pack):
    problem = Problem(batch, 4096, 4096, 32, key_heads, 128, 128, False, True, None, False)
    assert choose_backward(problem, *H100)[0] == pack
