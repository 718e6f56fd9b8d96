"""The phases of a site and of the coordinator, and every move between them."""

from enum import Enum, auto
from typing import Generic, TypeVar

from mpifgm.errors import ProtocolError

P = TypeVar("P", bound=Enum)


class SitePhase(Enum):
    OPENING = auto()
    TRAINING = auto()
    GRANTED = auto()  # deterministic timings: it has been told to train one batch
    AWAY = auto()  # the user's loop is busy with something else, and has the weights
    PAUSED = auto()
    DONE = auto()
    DONE_PAUSED = auto()
    CLOSING = auto()
    ENDED = auto()


class RunPhase(Enum):
    TRAINING = auto()
    PAUSED = auto()
    STOPPING = auto()  # the sites have been told to train no more
    CONCLUDING = auto()  # the last synchronisation
    CONCLUDED = auto()
    CLOSING = auto()


S, R = SitePhase, RunPhase

SITE_MOVES = {
    S.OPENING: {"begin": S.TRAINING},
    S.TRAINING: {"grant": S.GRANTED, "leave": S.AWAY, "pause": S.PAUSED, "run out": S.DONE},
    S.GRANTED: {"report": S.TRAINING, "leave": S.AWAY, "run out": S.DONE},
    S.AWAY: {"return": S.TRAINING},
    S.PAUSED: {"continue": S.TRAINING, "close": S.CLOSING},
    S.DONE: {"pause": S.DONE_PAUSED},
    S.DONE_PAUSED: {"continue": S.DONE, "close": S.CLOSING},
    S.CLOSING: {"end": S.ENDED},
}
for _phase in (S.TRAINING, S.GRANTED, S.PAUSED, S.DONE, S.DONE_PAUSED):  # of a site that has dialled in
    SITE_MOVES[_phase] |= {"reopen": S.OPENING, "depart": S.ENDED}
RUN_MOVES = {
    R.TRAINING: {"pause": R.PAUSED, "stop": R.STOPPING, "conclude": R.CONCLUDING},
    R.PAUSED: {"continue": R.TRAINING, "close": R.CLOSING},
    R.STOPPING: {"conclude": R.CONCLUDING},
    R.CONCLUDING: {"pause": R.CONCLUDED},
    R.CONCLUDED: {"close": R.CLOSING},
}


class Phases(Generic[P]):
    """Starts in the table's first phase."""

    def __init__(self, moves: dict[P, dict[str, P]]) -> None:
        self._moves, self.now = moves, next(iter(moves))

    def allows(self, move: str) -> bool:
        return move in self._moves.get(self.now, {})

    def move(self, move: str) -> None:
        if not self.allows(move):
            raise ProtocolError(f"it cannot {move} in the phase {self.now.name}")
        self.now = self._moves[self.now][move]
