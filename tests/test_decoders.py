"""Any bytes give a value or a clean refusal, in memory that follows their length. Seeded mutations of real frames."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from support import SparseCodec, sync_for

from mpifgm import serial
from mpifgm.compression.base import BadPayload, Form
from mpifgm.compression.dense import DenseCodec, LowRankCodec, deflated
from mpifgm.compression.segments import Segment
from mpifgm.compression.update import Gauges, Tiled, Update, checked
from mpifgm.errors import ProtocolError
from mpifgm.protocols.rounds import Drift
from mpifgm.runtime import messages
from mpifgm.sync.averager import Averager
from mpifgm.transport.base import instant_network
from mpifgm.transport.grpc.conduit import HEADER, Conduit
from mpifgm.transport.wire import Wire

LAYOUT = [Segment("weight", (24, 20), "float32")]
VALUES = np.random.default_rng(0).standard_normal((24, 20), np.float32)
DENSE = {
    "raw": {0: DenseCodec(32).encode(VALUES).payload},
    "quantised": {0: DenseCodec(4).encode(VALUES).payload},
    "deflated": {0: deflated(VALUES.round())},
    "factored": {0: LowRankCodec(2, DenseCodec(8)).encode(VALUES).payload},
    "tiled": {
        0: Tiled(Form.TILED, (24, 20), 0, tuple((n, DenseCodec(3).encode(VALUES[:12]).payload) for n in (0, 12)))
    },
}
DRIFTS = {name: Update(tensors) for name, tensors in DENSE.items()}
DRIFTS["sparse"] = Update(sparse=SparseCodec(0.1).encode(VALUES.ravel()).payload)
ODD = [None, -1, 0, 1 << 40, 0.5, float("nan"), True, "x", b"", b"\xff" * 64, (), (1 << 31,) * 3, {}, np.zeros(3, "i1")]


def with_bytes_changed(frame, random):
    frame = bytearray(frame)
    for _ in range(random.integers(1, 4)):
        at = int(random.integers(min(len(frame), random.choice([40, 10**6]))))
        frame[at : at + random.integers(3)] = random.bytes(random.integers(1, 3))
    return frame[: random.integers(1, len(frame) + 1)] if random.random() < 0.1 else frame


def with_a_field_changed(value, random):
    if isinstance(value, dict) and value and random.random() < 0.95:
        return {key: with_a_field_changed(item, random) for key, item in value.items()}
    if isinstance(value, tuple) and value and random.random() < 0.9:
        at = random.integers(len(value))
        return (*value[:at], with_a_field_changed(value[at], random), *value[at + 1 :])
    return ODD[random.integers(len(ODD))]


def take(frame):
    """As a coordinator does. What passes the checks must be safe to use."""
    wire = Wire(instant_network(2)[0], messages.ALL)
    wire.on_bad_frame = print
    try:
        update = checked(getattr(wire.decode(frame), "update", Update()), dict(enumerate(LAYOUT)))
    except ProtocolError:
        return False
    averager = Averager(LAYOUT, sync_for(480, codec="sparse"), {0: np.zeros((24, 20), "f4")})
    averager.add(update, 1)
    averager.step(1, final=False)
    assert np.isfinite(averager.anchor[0]).all()
    return True


@pytest.mark.parametrize("name", DRIFTS)
def test_a_damaged_drift_is_refused_or_harmless(name):
    random, good = np.random.default_rng(len(name)), serial.dumps((Drift.code, 0, 1, 1.0, DRIFTS[name]))
    assert take(good)
    frames = [with_bytes_changed(good, random) for _ in range(400)]
    frames += [serial.dumps((Drift.code, 0, 1, 1.0, with_a_field_changed(DRIFTS[name], random))) for _ in range(400)]
    tracemalloc.start()
    taken = sum(map(take, frames))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert taken < len(frames) and peak < 4 << 20


def test_noise_and_lists_that_claim_to_be_long_take_little_memory():
    random, nested = np.random.default_rng(0), b"\xdd\x00\x01\x00\x00" * 1000 + bytes(1 << 16)
    frames = [bytearray(random.bytes(random.integers(1, 200))) for _ in range(2000)]
    tracemalloc.start()
    assert not take(bytearray(b"\xff" + len(nested).to_bytes(4, "little") + nested)) and sum(map(take, frames)) < 20
    assert tracemalloc.get_traced_memory()[1] < 4 << 20
    tracemalloc.stop()


def test_any_packets_give_frames_within_the_limit_or_a_refusal():
    random, frames = np.random.default_rng(0), []
    for _ in range(300):
        conduit = Conduit(largest_frame=100)
        stream = conduit.attach(0)
        with contextlib.suppress(ProtocolError):
            for _ in range(20):
                header = HEADER.pack(random.integers(5), random.choice([0] * 9 + [7]))
                frames.append(conduit.take((header + random.bytes(40))[: random.integers(3, 46)], stream))
    assert 0 < max(len(frame) for frame in frames if frame) <= 100


def test_a_header_of_4_gib_has_a_length_field():
    body = serial.dumps("text")[1:]
    assert serial.loads(bytearray(b"\xff" * 5 + len(body).to_bytes(8, "little") + body)) == "text"


@pytest.mark.parametrize("slow", [-1, 101])
def test_a_site_cannot_call_more_values_slow_than_the_model_has(slow):
    segments = {0: Segment("weight", (10, 10), "float32")}
    assert checked(Update(gauges=Gauges(0, None, 100)), segments).gauges.slow == 100
    with pytest.raises(BadPayload, match="gauges"):
        checked(Update(gauges=Gauges(0, None, slow)), segments)
