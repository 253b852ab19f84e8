"""How many queries sequence parallelism takes at a time, where attention needs a dense mask."""

_MOST_QUERIES, _FEWEST_QUERIES = 2048, 16  # in a block
_MOST_SCORES = 2**28  # that a block holds at once: those of all heads if eager, or else its mask


def queries_in_a_block(scores_of_each: int) -> int:
    return min(max(_MOST_SCORES // scores_of_each, _FEWEST_QUERIES), _MOST_QUERIES)
