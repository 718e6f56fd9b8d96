import io

import numpy as np
import pytest
import torch
from support import SparseCodec, over_the_wire

from mpifgm import serial
from mpifgm.compression import dense, sparse
from mpifgm.compression.base import HOST, BadPayload
from mpifgm.compression.dense import DenseCodec, LowRankCodec
from mpifgm.compression.sparse import Entries
from mpifgm.compression.update import Payload, add_to
from mpifgm.sync.config import Sync, SyncConfig, Task
from mpifgm.tensors import devices

LIBRARIES = {"numpy": HOST, "torch": devices.backend(torch.device("cpu"))}
CODECS = [
    *map(DenseCodec, (3, 4, 8, 16, 32)),
    *(LowRankCodec(4, DenseCodec(bits)) for bits in (3, 4, 8, 16, 32)),
    *map(SparseCodec, (0.003, 0.05, 1.0)),
]
SHAPES = [(), (1,), (255,), (257,), (40, 90), (90, 40), (32, 3, 5, 5)]


def noise(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


@pytest.mark.parametrize("bits", [3, 4, 8, 16])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_quantisation_errs_by_half_a_step_at_most(bits, scale):
    for shape in SHAPES:
        values = np.asarray(noise(shape) * np.float32(scale))
        error = np.abs(DenseCodec(bits).encode(values).payload.values() - values).max()
        assert error <= 0.52 * np.abs(values).max() / (2 ** (bits - 1) - 1)


def through_the_wire(payload):
    return over_the_wire(payload, Payload | sparse.Sparse)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_every_codec_keeps_the_contract(codec, library):
    on = LIBRARIES[library]
    for shape in SHAPES:
        values = np.asarray(np.random.default_rng(0).uniform(-1, 1, shape), np.float32)
        payload, sent = codec.encode(on.from_host(values.copy()), on)
        assert len(serial.dumps({70_000: payload})) <= payload.nbytes <= codec.largest_size(shape)
        add_to(target := np.ones(shape, np.float32), through_the_wire(payload))
        assert np.array_equal(target, 1 + payload.values())
        assert np.allclose(on.to_host(sent), payload.values(), atol=1e-5)
        assert np.linalg.norm(values - payload.values()) < np.linalg.norm(values)
        with pytest.raises(BadPayload, match="shape"):
            add_to(np.zeros((*shape, 2), np.float32), payload)


@pytest.mark.parametrize("codec", [DenseCodec(4), LowRankCodec(4, DenseCodec(4)), SparseCodec(0.05)], ids=repr)
def test_a_payload_that_lies_about_its_size_is_refused_before_anything_is_allocated(codec):
    payload = codec.encode(noise((40, 90))).payload
    with pytest.raises(BadPayload):
        add_to(np.zeros((40, 90), np.float32), payload._replace(shape=(10**6, 10**6)))
    with pytest.raises(BadPayload):
        add_to(np.zeros((4, 9), np.float32), payload._replace(shape=(4, 9)))


def test_sparse_positions_cost_little_more_than_their_entropy_and_may_lie_far_apart():
    payload = SparseCodec(0.005).encode(values := noise((4000, 4000))).payload
    assert 8 * payload.nbytes / 80_000 < 1.01 * (np.log2(200 * np.e) + 1) and len(payload.blocks) == 2
    assert np.abs(values.ravel()[payload.entries().positions]).min() == np.sort(np.abs(values), None)[-80_000]
    far = Entries(np.array([0, 1, 3 << 20, 7 << 30]), np.array([1, -2, 2, -0.5], np.float32))
    assert all(map(np.array_equal, through_the_wire(sparse.pack((1 << 33,), far)).entries(), far))


@pytest.mark.parametrize("density", [0.0005, 0.05])
def test_long_sparse_messages_combine_as_dense_ones_would(density):
    dense = noise((70, 100_000))
    dense[np.random.default_rng(1).random(dense.shape, np.float32) > density] = 0
    dense[0] = 0
    parts = [Entries(np.flatnonzero(row), row[row != 0]) for row in dense]
    sums, senders = dense.sum(0, np.float64), np.count_nonzero(dense, 0)
    places, values = Entries.combined(parts)
    assert np.array_equal(places, np.flatnonzero(senders)) and np.array_equal(values, sums[places].astype("f4"))


def test_a_part_of_a_long_sparse_message_is_picked_out_block_by_block():
    payload, sizes = SparseCodec(0.2).encode(noise(1_000_000)).payload, []
    picked = next(
        payload.in_pieces([10**6], lambda block: sizes.append(len(block.values)) or block.within(300_000, 700_000))
    )
    assert all(map(np.array_equal, picked, payload.entries().within(300_000, 700_000)))
    assert max(sizes) < sum(sizes) / 3


def test_the_quick_search_finds_what_topk_finds():
    magnitudes = torch.from_numpy(np.abs(noise((3, 4096))))
    assert torch.equal(devices.largest(magnitudes, 20).sort().values, magnitudes.topk(20).indices.sort().values)
    tied = torch.tensor([[0, 2, 0, 0, 0], [1, 1, float("nan"), 1, 5], [3, 1, 4, 0, 2]], dtype=torch.float64)
    assert devices.largest(tied, 3).tolist() == [[0, 1, 2], [0, 2, 4], [0, 2, 4]]


@pytest.mark.parametrize("shape", [(40, 90), (90, 40)])
@pytest.mark.parametrize("scale", [0, 1e-25, 1, 1e25])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_low_rank_matrix_survives_factoring(shape, scale, library):
    matrix = noise((shape[0], 3)) @ noise((3, shape[1]), 1) * np.float32(scale)
    on = LIBRARIES[library]
    payload = LowRankCodec(4, DenseCodec(16)).encode(on.from_host(matrix), on).payload
    assert np.abs(payload.values() - matrix).max() <= 1e-3 * scale
    assert payload.nbytes < matrix.nbytes / 8


def test_decoding_does_not_depend_on_the_order_of_summation():
    left, right = noise((64, 50)), noise((64, 70), 1) * np.logspace(-4, 0, 64, dtype="f4")[:, None]
    order = np.random.default_rng(0).permutation(64)
    assert (left.T @ right).tobytes() != (left[order].T @ right[order]).tobytes()
    assert dense.exact_product(left, right).tobytes() == dense.exact_product(left[order], right[order]).tobytes()


def test_small_models_are_not_compressed_unless_asked():
    assert SyncConfig().resolve(Task(500))[:2] == (32, 0)
    assert SyncConfig(bits=4).resolve(Task(500)).bits == 4
    assert SyncConfig().resolve(Task(10**6)).sparse and SyncConfig(codec="dense").resolve(Task(10**6)).bits <= 4
    assert SyncConfig().resolve(Task(10**6, network=False)) == Sync()


def test_a_language_model_is_sparse_unless_a_key_of_another_codec_is_set():
    task = Task(10**6, embeds=True)
    assert SyncConfig().resolve(task).relays(4) and SyncConfig(momentum=0).resolve(task).sparse
    assert not SyncConfig().resolve(task).relays(16)
    assert SyncConfig(low_rank=8).resolve(task)[:2] == (3, 8) and SyncConfig(codec="dense").resolve(task)[:2] == (3, 0)
    for keys in ({"low_rank": 0}, {"bits": 8}, {"momentum": 0.5}, {"codec": "low_rank"}):
        assert not SyncConfig(**keys).resolve(task).sparse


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
