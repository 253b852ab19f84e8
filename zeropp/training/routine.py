"""Stage 3: which moves all ranks make together, when each may want different ones.

Note [Ranks that differ]
A *pass* is one outermost forward or backward. Its *routine* is a list of moves that every rank
makes, in order, whatever its own *path* is. Weights do not change between steps, so a rank can
make a move that it has no use for: it joins the gathers and drops the result, and it sends zeros
for gradients. A rank whose next move is further down the routine makes those in between. If its
move is not there at all, it pulls the unit from its peers, and the unit's gradients wait for the
end of the backward. So the routine decides only speed, and never the result.

A forward starts with an optional agreement, since peers may never come to it. If they do not, the
rank goes through it *alone*, by pulls. A backward that trains needs none, as all ranks must run it.

While ranks have been alike, the routine is just the last path. A rank that departs from it first
*offers* its move, and if all offer the same, they make it. Once an offer has failed, the routine is
the union of the ranks' paths, and nobody offers any more. Ranks tell each other what the union
lacked when they next start a pass together.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.training.moves import Kind, Move, Moves, find, unite

_OFFER_ORDER = 1  # above a read, and below the start of any pass: see `Mesh.together`
_OFFER_PATIENCE = 30.0  # seconds; ranks that are alike must not part because one is compiling
_LOST, _NEWS = 1, 2  # flags at the start of a pass
_REVIEW_EVERY = 64  # passes, after which a union drops the moves that no rank has wanted
_MOST_PATHS = 8  # that are added to a union at once; others are added when they come again


@dataclass(eq=False)
class _Routine:
    """`moves`, `is_union` and `passes` are the same on every rank."""

    moves: Moves
    is_union: bool = False
    passes: int = 0
    # A bit for each move: whether this rank has wanted it in some, and in all, of those passes.
    ever: int = 0
    always: int = -1


class _News(NamedTuple):
    """What ranks have found out about one routine."""

    paths: frozenset[Moves] = frozenset()  # that it did not serve
    ever: int = 0
    always: int = -1

    def united(self, other: "_News") -> "_News":
        paths = sorted(self.paths | other.paths, key=lambda path: (len(path), path))
        latest = frozenset(paths[-_MOST_PATHS:])
        return _News(latest, self.ever | other.ever, self.always & other.always)


def _unite_news(ours: dict[str, _News], theirs: dict[str, _News]) -> dict[str, _News]:
    return ours | {name: news.united(ours.get(name, news)) for name, news in theirs.items()}


@dataclass(eq=False)
class Pass:
    """One pass that all ranks have started together, and how far this rank is along it."""

    name: str
    mesh: Mesh
    moves: Moves | None  # of the routine; None if this is the first such pass
    offers: bool
    # Given the moves made so far, guesses the rest. Only a first pass in which ranks differ asks.
    guess: Callable[[list[Move]], Moves]
    first_is_agreed: bool = False
    cursor: int = 0
    made: list[Move] = field(default_factory=list)
    path: list[Move] = field(default_factory=list)
    wanted: int = 0  # a bit for each of the routine's moves that this rank wanted
    differed: bool = False  # whether an offer has failed
    unserved: bool = False  # whether this rank has wanted more than the routine gave

    def follow(self, wanted: Move, make: Callable[[Move, bool], None]) -> None:
        """Have `make` called for each move up to `wanted`, and told if it was just agreed on."""
        self.path.append(wanted)
        moves = self.moves or ()
        index = find(wanted, moves, self.cursor, past_turns=True)
        agreed, self.first_is_agreed = self.first_is_agreed, False
        if index == self.cursor and moves[index] == wanted:
            self.wanted |= 1 << index
        elif agreed := agreed or self._offer(wanted):
            index = self.cursor - 1 if index is None else index
        else:
            self._skip_to(wanted, make)
            return
        self.cursor = index + 1
        self.made.append(wanted)
        make(wanted, agreed)

    def finish(self, make: Callable[[Move, bool], None]) -> None:
        """Make the moves that are left, unless no rank wants them."""
        if (self.moves is None or self.cursor < len(self.moves)) and not self._offer(None):
            self._make_until(len(self._to_follow()), make)

    def _offer(self, wanted: Move | None) -> bool:
        if self.offers:
            what = Action.MOVE(repr(wanted), len(self.made), self.name)
            # In a first pass every rank comes to an offer. Later a peer may be done with the pass.
            patient = True if self.moves is None else _OFFER_PATIENCE
            self.offers = self.mesh.together(what, _OFFER_ORDER, patient=patient) is not None
            self.differed = not self.offers
        return self.offers

    def _to_follow(self) -> Moves:
        # With no routine every rank offers every move, so all get here after the same ones.
        if self.moves is None:
            self.moves, self.cursor = self.guess(self.made), 0
        return self.moves

    def _skip_to(self, wanted: Move, make: Callable[[Move, bool], None]) -> None:
        moves = self._to_follow()
        if (index := find(wanted, moves, self.cursor)) is not None:
            self.wanted |= 1 << index
            self.unserved |= moves[index].united(wanted) != moves[index]
            self._make_until(index + 1, make)
            return
        self.unserved = True
        if wanted.kind is Kind.TURN:  # peers may need any of the rest before they come to it
            self._make_until(len(moves), make)

    def _make_until(self, stop: int, make: Callable[[Move, bool], None]) -> None:
        for move in self._to_follow()[self.cursor : stop]:
            self.cursor += 1
            self.made.append(move)
            make(move, False)


class Routines:
    """The routine of each kind of pass, by its name."""

    def __init__(self, mesh: Mesh, units: int) -> None:
        self._mesh, self._units = mesh, units
        self._routines: dict[str, _Routine] = {}  # the least recently used first
        self._news: dict[str, _News] = {}

    def meet(
        self, name: str, order: int, patient: bool | float, pinned: int, lost: bool
    ) -> bool | None:
        """Return None if this rank must go through a pass alone; else whether any has `lost`."""
        what, own = Action.START_PASS(name, pinned), _LOST * lost | _NEWS * bool(self._news)
        if (flags := self._mesh.together(what, order, own, patient)) is None:
            return None
        if flags & _NEWS:
            news, self._news = self._news, {}
            united = self._mesh.all_reduce_object(Action.LEARN_ROUTINE(), news, _unite_news)
            for each in united.keys() & self._routines.keys():
                self._learn(self._routines[each], united[each])
        return bool(flags & _LOST)

    def start(self, name: str, guess: Callable[[list[Move]], Moves]) -> Pass:
        if (routine := self._routines.get(name)) is None:
            return Pass(name, self._mesh, None, offers=True, guess=guess)
        return Pass(name, self._mesh, routine.moves, not routine.is_union, guess)

    def record(self, ended: Pass) -> None:
        # A pass may have no collective of all ranks, as when each node holds the whole model.
        # A peer that is still at an offer in it must see all the same that this rank has gone past.
        self._mesh.advance()
        routine = self._routines.pop(ended.name, None) or _Routine(())
        self._routines[ended.name], routine.moves = routine, tuple(ended.made)
        if len(self._routines) > 64 + 4 * self._units:  # a script may call each unit by itself
            del self._routines[next(iter(self._routines))]
        if ended.differed or ended.unserved:
            self._tell(ended.name, _News(frozenset([tuple(ended.path)] if ended.unserved else [])))
        if routine.is_union:
            routine.passes += 1
            routine.ever |= ended.wanted
            routine.always &= ended.wanted
            if routine.passes >= _REVIEW_EVERY:
                self._tell(ended.name, _News(ever=routine.ever, always=routine.always))

    def _tell(self, name: str, news: _News) -> None:
        self._news = _unite_news(self._news, {name: news})

    def _learn(self, routine: _Routine, news: _News) -> None:
        before, routine.is_union = routine.moves, True
        is_reviewed = routine.passes >= _REVIEW_EVERY
        if is_reviewed:
            routine.moves = tuple(move for i, move in enumerate(before) if news.ever >> i & 1)
            routine.is_union = news.ever != news.always or bool(news.paths)
        routine.moves = self._with_paths(routine.moves, news.paths)
        if is_reviewed or len(routine.moves) != len(before):
            routine.passes, routine.ever, routine.always = 0, 0, -1

    def _with_paths(self, moves: Moves, paths: Iterable[Moves]) -> Moves:
        for path in sorted(paths):
            # Every rank makes every move, so a union of many orders would cost more than pulls.
            if len(united := unite(moves, path)) <= max(len(moves), 2 * len(path), 2 * self._units):
                moves = united
        return moves
