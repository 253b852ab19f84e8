"""Stage 3, where each rank draws its own paths and lone reads, against one plain process.

CI draws a few. To draw more:

    ZEROPP_CASES=2000 pytest tests/engine/test_drawn_paths.py
"""

import os

import paths
import pytest

CASES = int(os.environ.get("ZEROPP_CASES", "15"))
FIRST_SEED = int(os.environ.get("ZEROPP_FIRST_SEED", "0"))
PROGRAMS_A_TEST = 6


def drawn_batches():
    seeds = range(FIRST_SEED, FIRST_SEED + CASES)
    for size in (2, 3, 4):
        own = [seed for seed in seeds if paths.ranks_of(seed) == size]
        for start in range(0, len(own), PROGRAMS_A_TEST):
            batch = own[start : start + PROGRAMS_A_TEST]
            marks = [pytest.mark.slow] * (size > 2 or start > 0)
            yield pytest.param(batch, id=f"{size} ranks from seed {batch[0]}", marks=marks)


@pytest.mark.every_case
@pytest.mark.parametrize("seeds", list(drawn_batches()))
@pytest.mark.slow
def test_ranks_that_draw_their_own_paths_and_reads_match_one_process(ranks, seeds):
    paths.check(ranks, {f"seed {seed}": paths.draw_program(seed) for seed in seeds})
