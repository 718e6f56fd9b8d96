import io

import numpy as np
import pytest
import torch

from mpifgm import serial
from mpifgm.compression import codec
from mpifgm.compression.config import Sync, SyncConfig
from mpifgm.compression.feedback import Encoder
from mpifgm.compression.segments import Segment
from mpifgm.learning.tensors import backend

SHAPES = [(), (1,), (255,), (257,), (40, 90), (90, 40), (32, 3, 5, 5)]


def noise(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


@pytest.mark.parametrize("bits", [3, 4, 8, 16])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_quantisation_errs_by_half_a_step_at_most(bits, scale):
    for shape in SHAPES:
        values = np.asarray(noise(shape) * np.float32(scale))
        error = np.abs(codec.decode(codec.encode(values, bits, 0)) - values).max()
        assert error <= 0.52 * np.abs(values).max() / (2 ** (bits - 1) - 1)


@pytest.mark.parametrize("bits", [3, 4, 8, 16, 32])
@pytest.mark.parametrize("rank", [0, 4])
def test_the_size_bounds_hold(bits, rank):
    for shape in SHAPES:
        values = np.asarray(np.random.default_rng(0).uniform(-1, 1, shape), np.float32)
        packed = {70_000: codec.encode(values, bits, rank)}
        assert len(serial.dumps(packed)) <= codec.size_of(packed) <= codec.largest_size(shape, bits, rank)


@pytest.mark.parametrize("shape", [(40, 90), (90, 40)])
@pytest.mark.parametrize("scale", [0, 1e-25, 1, 1e25])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_low_rank_matrix_survives_factoring(shape, scale, library):
    matrix = noise((shape[0], 3)) @ noise((3, shape[1]), 1) * np.float32(scale)
    on = codec.HOST if library == "numpy" else backend(torch.device("cpu"))
    piece = codec.encode(on.from_host(matrix), 16, 4, on)
    assert np.abs(codec.decode(piece) - matrix).max() <= 1e-3 * scale
    assert codec.size_of({0: piece}) < matrix.nbytes / 8


def test_decoding_does_not_depend_on_the_order_of_summation():
    left, right = noise((64, 50)), noise((64, 70), 1) * np.logspace(-4, 0, 64, dtype="f4")[:, None]
    order = np.random.default_rng(0).permutation(64)
    assert (left.T @ right).tobytes() != (left[order].T @ right[order]).tobytes()
    assert codec._exact_product(left, right).tobytes() == codec._exact_product(left[order], right[order]).tobytes()


def test_error_feedback_loses_nothing():
    encoder, segment = Encoder(Sync(bits=3, low_rank=2)), Segment("w", (30, 40), "float32")
    drifts = [noise((30, 40), seed) for seed in range(20)]
    received = sum(codec.decode(encoder.encode(0, segment, drift.copy())) for drift in drifts)
    assert np.allclose(received + encoder.residuals[0], sum(drifts), atol=1e-4)


def test_small_models_are_not_compressed_unless_asked():
    assert SyncConfig().resolve(500, True)[:2] == (32, 0)
    assert SyncConfig(bits=4).resolve(500, True).bits == 4
    assert SyncConfig().resolve(10**6, True).bits <= 4
    assert SyncConfig().resolve(10**6, False) == Sync()


def test_large_models_keep_a_higher_rank_and_take_momentum_only_when_asked():
    large, usual = SyncConfig().resolve(10**8, True), SyncConfig().resolve(10**6, True)
    assert large.low_rank > usual.low_rank > 0
    assert large.momentum == 0 < usual.momentum
    assert SyncConfig(momentum=0.5).resolve(10**8, True).momentum == 0.5


def test_serial_round_trip_and_no_objects():
    value = {
        "a": (1, None, "é"),
        (1, 2): {3, 4},
        5: np.arange(3, dtype="i1"),
        6: noise((2, 3)).T,
        7: "x" * 300,
    }
    back = serial.loads(serial.dumps(value))
    serial.dump(value, file := io.BytesIO())
    assert file.getvalue() == serial.dumps(value)
    assert all(np.array_equal(back[key], value[key]) for key in value) and back[6].flags.aligned
    with pytest.raises(TypeError):
        serial.dumps(np.array([object()]))
