"""The union of the ranks' paths at stage 3."""

from hypothesis import given
from hypothesis import strategies as st

from zeropp.training.moves import Kind, Move, find, unite

masks = st.integers(0, 3)
moves = st.builds(Move, st.sampled_from([Kind.FORWARD, Kind.BORROW]), *[masks] * 5)
paths = st.lists(moves | moves | st.just(Move(Kind.TURN)), max_size=8).map(tuple)


def serves(routine, path):
    start = 0
    for move in path:
        index = find(move, routine, start)
        if index is None or routine[index].united(move) != routine[index]:
            return False
        start = index + 1
    return True


def places(path):
    return tuple(Move(*move[:2], pinned=-1) for move in path)


@given(paths, paths)
def test_a_union_serves_the_new_path_and_has_every_old_move(routine, path):
    united = unite(routine, path)
    assert serves(united, path) and serves(united, places(routine))
    assert len(united) <= len(routine) + len(path)
    assert unite(united, path) == united


def test_paths_that_skip_layers_unite_to_all_layers_in_order():
    def path(*units):
        return tuple(Move(Kind.FORWARD, unit) for unit in units)

    assert unite(path(0, 1, 3, 5), path(0, 1, 2, 3, 4, 5)) == path(0, 1, 2, 3, 4, 5)
    assert unite(path(0, 3, 4), path(0, 1, 2, 3)) == path(0, 1, 2, 3, 4)
