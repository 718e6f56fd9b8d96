"""The runtime's own messages, in the order that a run uses them."""

from typing import Any

from mpifgm.compression.segments import State
from mpifgm.messages import Message
from mpifgm.protocols import PROTOCOLS, growth

Values = tuple[Any, ...]  # a named tuple, which arrives as a plain one


# Starting.


class Arrival(Message, kind="runtime"):
    host: str
    cores: tuple[int, ...]


class Place(Message, kind="runtime"):
    local_rank: int
    threads: int
    drift_at: int | None
    default_out: str


class Offer(Message, kind="runtime"):
    summary: dict[str, Any]


class Agreement(Message, kind="runtime"):
    schema: str


class Ready(Message, kind="runtime"):
    layout: tuple[Values, ...]
    fingerprint: bytes
    checkpoints: tuple[int, ...]
    holds_out: bool
    config: str | None  # from site 1 of a user's loop, where rank 0 has none of its own
    out: str | None


class Start(Message, kind="runtime"):
    attempt: int
    token: str
    format: int
    sync: Values
    checkpoint: int | None
    whole: bool  # everything is restored from it; otherwise only the shared model
    batches: int


class Digest(Message, kind="runtime"):
    value: bytes
    shares_folder: bool


class Donate(Message, kind="runtime"):
    pass


class Weights(Message, kind="model"):
    state: State


class Go(Message, kind="runtime"):
    pass


# Training.


class Turn(Message, kind="runtime"):
    """Deterministic timings: take the next message from each of `senders`, or train one batch."""

    senders: tuple[int, ...]
    train: bool


class Report(Message, kind="runtime"):
    sent_to: tuple[int, ...]
    trained: bool
    ready: bool


class Progress(Message, kind="runtime"):
    """The scores and the bytes sent to other sites are those since the last of these."""

    batches: int
    round: int
    own: Values
    shared: Values
    peer_bytes: int
    peer_control_bytes: int


class Heartbeat(Message, kind="runtime"):
    pass


class Fetch(Message, kind="runtime"):
    pass


class Snapshot(Message, kind="runtime"):
    state: State


class Resting(Message, kind="control"):
    resting: bool
    done: bool


class Stop(Message, kind="control"):
    pass


class Request(Message, kind="runtime"):
    """A site asks for the run to end: for good, or after a checkpoint."""

    reason: str
    interrupt: bool


# Checkpoints.


class Pause(Message, kind="runtime"):
    pass


class Paused(Message, kind="runtime"):
    sent: dict[int, int]


class Save(Message, kind="runtime"):
    number: int
    expected: int  # messages that were sent to this site, which must all have arrived


class Saved(Message, kind="runtime"):
    number: int
    rows: dict[str, int]


class Continue(Message, kind="runtime"):
    keep: tuple[int, ...]


# Ending.


class Finish(Message, kind="runtime"):
    status: str
    reason: str
    save_model: bool


class Farewell(Message, kind="runtime"):
    digest: bytes
    held_out: Values
    model: bytes | None


class Trouble(Message, kind="runtime"):
    exit_status: int
    text: str


class Halt(Message, kind="runtime"):
    exit_status: int
    text: str


class Gone(Message, kind="runtime"):
    pass


# These are acted on as they arrive. All others are mail, whose delivery the timing decides.
IMMEDIATE = (
    *(Arrival, Place, Offer, Agreement, Ready, Start, Digest, Donate, Weights, Go),
    *(Turn, Report, Progress, Heartbeat, Fetch, Snapshot, Request),
    *(Pause, Paused, Save, Saved, Continue, Finish, Farewell, Trouble, Halt, Gone),
)
MAIL = tuple(dict.fromkeys((Resting, Stop, *growth.MESSAGES, *(cls for p in PROTOCOLS.values() for cls in p.messages))))
ALL = IMMEDIATE + MAIL
