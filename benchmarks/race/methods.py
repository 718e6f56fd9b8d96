"""How each method joins the loop. It gives the module to call, and the function that takes a step.

All start from one seed, so none of them sends the first weights.
"""

import contextlib
import datetime
import itertools
import os
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from race.network import ADDRESSES

Joined = Iterator[tuple[nn.Module, Callable[[], object]]]
_PATIENCE = datetime.timedelta(hours=1)


def alone(model: nn.Module, optimizer: Optimizer) -> Joined:
    yield model, optimizer.step


def ddp(model: nn.Module, optimizer: Optimizer, hook: str = "", rank: int = 0) -> Joined:
    """mpifgm runs this one too, under `mpifgm launch`."""
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    distributed.init_process_group("gloo")
    # On Gloo, PowerSGD needs one bucket.
    buckets = {"bucket_cap_mb": 1000} if rank else {}
    wrapped = DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True, **buckets)
    if hook == "fp16":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if rank:
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2, orthogonalization_epsilon=1e-8)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield wrapped, optimizer.step
    distributed.destroy_process_group()


def sparseloco(model: nn.Module, optimizer: Optimizer, period: int, chosen: int, outer_rate: float) -> Joined:
    from race.sparseloco import SparseLoCo

    distributed.init_process_group("gloo")
    outer, steps = SparseLoCo(model, chosen, outer_rate), itertools.count(1)
    optimizer.register_step_post_hook(lambda *_: None if next(steps) % period else outer.exchange())
    yield model, optimizer.step
    distributed.destroy_process_group()


def diloco(
    model: nn.Module, optimizer: Optimizer, period: int, outer_rate: float, momentum: float, fragments: int = 1
) -> Joined:
    """torchft's. With several fragments it streams. Its quantiser needs a GPU."""
    import torchft
    from torchft._torchft import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host = int(os.environ["RANK"])
    lighthouse = None if host else LighthouseServer(bind="0.0.0.0:29510", min_replicas=2, quorum_tick_ms=10)
    store = distributed.TCPStore(ADDRESSES[host], 29511, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(_PATIENCE), lambda _: None, dict, 2, use_async_quorum=False, timeout=_PATIENCE,
        quorum_timeout=_PATIENCE, rank=0, world_size=1, store_addr=store.host, store_port=store.port,
        lighthouse_addr=f"http://{ADDRESSES[0]}:29510", replica_id=f"site{host}", hostname=store.host, init_sync=False,
    )  # fmt: skip
    parts = _fragments(model, fragments)
    outer = [torch.optim.SGD(part.parameters(), outer_rate, momentum, nesterov=True) for part in parts]
    delay = period // fragments - 1 if fragments > 1 else 0
    mixing = {"fragment_sync_delay": delay, "fragment_update_alpha": 0.5 if delay else 0.0}
    with DiLoCo(manager, parts, optimizer, outer, period, use_bucketization=True, **mixing):
        yield model, optimizer.step
    del lighthouse


def hivemind(model: nn.Module, optimizer: Optimizer, period: int) -> Joined:
    """Local updates, with the weights averaged in the background, in 16 bits. The swarm is the two hosts alone."""
    import hivemind
    from hivemind.compression import Float16Compression

    host = int(os.environ["RANK"])
    store = distributed.TCPStore(ADDRESSES[0], 29511, is_master=not host, wait_for_workers=False)
    peers = [store.get("first").decode()] if host else None
    dht = hivemind.DHT(peers, start=True, host_maddrs=[f"/ip4/{ADDRESSES[host]}/tcp/0"])
    store.set("second" if host else "first", str(dht.get_visible_maddrs()[0]))
    swarm = hivemind.Optimizer(
        dht=dht, run_id="race", batch_size_per_step=1, target_batch_size=2 * period, optimizer=optimizer,
        use_local_updates=True, matchmaking_time=1.0, averaging_timeout=60.0, next_chunk_timeout=60.0,
        state_averaging_compression=Float16Compression(), averager_opts={"request_timeout": 0.9},
        tracker_opts={"default_refresh_period": 0.5, "max_refresh_period": 0.5, "expected_drift_peers": 0},
    )  # fmt: skip
    store.get("second")
    yield model, swarm.step
    swarm.shutdown()  # The other host would wait for an averaging that this one has scheduled.


def _fragments(model: nn.Module, count: int) -> list[nn.Module]:
    """The largest tensors are dealt first, each to the fragment that is smallest."""
    parts = [nn.ParameterList() for _ in range(count)]
    for parameter in sorted(model.parameters(), key=torch.numel, reverse=True):
        parts[np.argmin([sum(map(torch.numel, part)) for part in parts])].append(parameter)
    return list(parts)


METHODS = {method.__name__: contextlib.contextmanager(method) for method in (alone, ddp, sparseloco, diloco, hivemind)}
