import gzip
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import toys
from support import simulator

from mpifgm.data import embedded, stream
from mpifgm.data.base import Arrays, Schema
from mpifgm.data.config import DataConfig, deal
from mpifgm.data.source import partition
from mpifgm.data.stream import Concepts, ShardStream
from mpifgm.data.user import UserData


def write_mnist(folder):
    folder.mkdir(parents=True)
    for name in embedded.MNIST_FILES:
        shape = (40, 28, 28) if "images" in name else (40,)
        values = np.random.default_rng(0).integers(10, size=shape, dtype="u1")
        (folder / f"{name}.gz").write_bytes(
            gzip.compress(bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes() + values.tobytes())
        )


@pytest.mark.parametrize("kind", ["iid", "by-label", "dirichlet"])
def test_partitions_give_each_row_to_one_site(kind):
    labels = np.arange(1003) % 10
    shards = partition(labels, 5, DataConfig(partition=kind, alpha=0.1), 0)
    assert sorted(np.concatenate(shards)) == list(range(1003)) and min(map(len, shards)) > 0
    commonest = np.mean([np.bincount(labels[shard]).max() / len(shard) for shard in shards])
    assert commonest < 0.2 if kind == "iid" else commonest > 0.3


def test_quotas_follow_the_rates_and_never_shrink():
    shares = DataConfig(rates="skewed").shares(8)
    assert deal(600, shares) == [270, 270] + [10] * 6
    quotas = np.array([deal(total, shares) for total in range(300)])
    assert (quotas.sum(1) == np.arange(300)).all() and (np.diff(quotas, axis=0) >= 0).all()


def test_each_example_is_used_once_a_pass():
    concepts = Concepts(Arrays(np.zeros((10, 1), "f4"), np.arange(10)), DataConfig(batch_size=4), Schema(shape=[1]), 0)
    stream = ShardStream(concepts, 1, 1.0)
    passes = torch.cat([stream.batch(number)[1] for number in range(10)]).view(4, 10)
    assert (passes.sort().values == torch.arange(10)).all() and len(passes.unique(dim=0)) == 4


def test_an_empty_shard_is_refused(out, capsys):
    assert simulator(out, "data.holdout=0.999", 3).run() == 2
    assert "has no training examples" in capsys.readouterr().err and not out.exists()


def test_each_augmentation_touches_half_of_the_images():
    images = torch.rand(1, 1, 28, 28).expand(2000, -1, -1, -1)
    untouched = (stream.augment(images, np.random.default_rng(0)) - images).abs().amax((1, 2, 3)) < 1e-3
    assert untouched.float().mean() == pytest.approx(1 / 16, abs=0.02)


def test_hog_finds_the_direction_of_an_edge():
    image = torch.zeros(1, 1, 28, 28)
    image[..., 10:] = 1
    vertical, horizontal = (stream.with_hog(x)[0, 784:].view(4, 4, 9) for x in (image, image.transpose(2, 3)))
    assert vertical[1, 1].tolist() == [1] + [0] * 8 and horizontal[1, 1].argmax() == 4 and not vertical[1, 2].any()


def test_one_rank_downloads_and_files_appear_whole(tmp_path, monkeypatch):
    downloads = []

    def download(root, download):
        downloads.append(root)
        write_mnist(Path(root, "MNIST/raw"))
        assert not (tmp_path / "data").exists()

    monkeypatch.setattr(torchvision.datasets, "MNIST", download)
    config = DataConfig(name="mnist", path=str(tmp_path / "data"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(embedded.fetch_mnist, [config] * 4))
    assert len(downloads) == 1 and embedded.mnist(config, "t10k").x.shape == (40, 1, 28, 28)


def test_missing_or_truncated_mnist_is_refused_before_anything_is_written(tmp_path, out, monkeypatch, capsys):
    def offline(root, download):
        raise RuntimeError("Error downloading")

    monkeypatch.setattr(torchvision.datasets, "MNIST", offline)
    words = f"data.name=mnist data.path={tmp_path}/data model.name=lenet data.augment=true stop.batches=3"
    assert simulator(out, words).run() == 2 and "could not be downloaded" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    write_mnist(raw := tmp_path / "data/MNIST/raw")
    assert simulator(out, words).run() == 0
    shutil.rmtree(out)
    (raw / "train-images-idx3-ubyte.gz").write_bytes((raw / "train-images-idx3-ubyte.gz").read_bytes()[:500])
    assert simulator(out, words).run() == 2 and "truncated" in capsys.readouterr().err and not out.exists()


def test_a_loaders_workers_are_spawned_not_forked():
    loader = torch.utils.data.DataLoader(toys.blobs(1), 8, num_workers=1)
    UserData(loader, DataConfig(), 1)
    assert loader.multiprocessing_context.get_start_method() == "spawn"


@pytest.mark.parametrize("form", ["examples", "loader", "list of batches"])
def test_iterables_of_examples_or_of_batches(form):
    data = toys.blobs(1, 24)
    loader = torch.utils.data.DataLoader(data, 8)
    given = {
        "examples": ((x.numpy(), int(y)) for x, y in data),
        "loader": loader,
        "list of batches": list(loader),
    }[form]
    x, y = next(UserData(given, DataConfig(batch_size=8), 1).batches)
    assert torch.equal(x, data[:8][0]) and torch.equal(y, data[:8][1])
