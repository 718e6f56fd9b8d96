import pytest
import torch

from mpifgm import Refusal
from mpifgm.runtime import placement
from mpifgm.runtime.messages import Arrival


def test_the_gpu_follows_the_rank_on_its_own_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    places = placement.share_hosts({rank: Arrival(host, (0,)) for rank, host in enumerate("aaabbb")})
    assert [placement.choose_device("auto", places[rank][0]).index for rank in range(1, 6)] == [0, 1, 0, 1, 0]
    assert placement.choose_device("cpu", 0).type == "cpu"


def test_cuda_that_is_absent_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert placement.choose_device("auto", 3).type == "cpu"
    with pytest.raises(Refusal, match="CUDA_VISIBLE_DEVICES is ''"):
        placement.choose_device("cuda", 0)


def test_sites_share_the_cores_that_they_may_use(monkeypatch):
    cores = [range(12)] * 4 + [range(12, 14), (14,), (14,)]
    places = placement.share_hosts({rank: Arrival("a", tuple(own)) for rank, own in enumerate(cores)})
    assert [places[rank][1] for rank in range(1, 7)] == [4, 4, 4, 2, 1, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert placement.use_threads(None, 5) == torch.get_num_threads() == 2
    assert placement.use_threads(1, 5) == torch.get_num_threads() == 1
