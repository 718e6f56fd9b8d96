"""torchft's DiLoCo on Gloo, on the `gpt` preset's model, streams and schedule. Run by gpt.py, inside link.sh.

pip install --no-deps torchft==0.2.0; pip install opentelemetry-{sdk,exporter-otlp-proto-http}==1.39.0
"""

import argparse
import json
from datetime import timedelta

import torch
from torch import distributed, multiprocessing, nn

from mpifgm import config as configs
from mpifgm.data.base import Reader
from mpifgm.data.source import Source
from mpifgm.data.stream import held_out_batches
from mpifgm.learning.models.networks import build_network, build_optimizer
from mpifgm.learning.scoring import evaluate, standard_loss

SITES, PATIENCE, LIGHTHOUSE = 4, timedelta(minutes=10), "127.0.0.1:29510"


def work(rank: int, options: argparse.Namespace) -> None:
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    torch.set_num_threads(1)
    lighthouse = None if rank else LighthouseServer(LIGHTHOUSE, SITES, heartbeat_timeout_ms=600_000)
    config = configs.load("gpt", options.keys)
    source = Source(config.data, config.seed, rank + 1, SITES)
    schema = Reader.agree({1: source.summary()}, config.data)
    stream, model = source.stream(schema), build_network(config.model, schema.shape, schema.outputs, config.seed)
    held_out = None if rank else Source(config.data, config.seed, 0, SITES).held_out(schema)
    inner = build_optimizer(config.optimizer, model)
    outer = torch.optim.SGD(model.parameters(), options.outer_lr, options.momentum, nesterov=True)
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    waits = dict.fromkeys(("timeout", "quorum_timeout", "connect_timeout", "heartbeat_interval"), PATIENCE / 10)
    places = {"store_addr": "127.0.0.1", "store_port": store.port, "lighthouse_addr": f"http://{LIGHTHOUSE}"}
    manager = Manager(
        ProcessGroupGloo(PATIENCE), lambda _: None, dict, SITES, use_async_quorum=False, init_sync=False,
        rank=0, world_size=1, replica_id=str(rank), hostname="localhost", **waits, **places,
    )  # fmt: skip

    quota, curve = config.stop.batches // SITES, []
    rounds = quota // options.period
    with DiLoCo(
        manager, [model], inner, outer, options.period, pin_memory=False, use_bucketization=True, bucket_cap_mb=100
    ):
        for number in range(rounds * options.period):
            x, y = stream.batch(number)
            inner.param_groups[0]["lr"] = config.optimizer.rate(number, quota)
            inner.zero_grad()
            standard_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip)
            inner.step()
            done, within = divmod(number + 1, options.period)
            if held_out and not within and (done == rounds or done % -(-rounds // 10) == 0):
                size = done * 2 * (SITES - 1) * 2 * sum(map(torch.numel, model.parameters()))  # a ring, at 16 bits
                loss = evaluate(model, standard_loss, held_out_batches(held_out, 0)).mean_loss
                curve.append(((number + 1) * SITES, size, loss))
    assert manager.current_step() == rounds, "a round was not committed"
    manager.shutdown()
    if lighthouse:
        print(json.dumps({"loss": curve[-1][2], "bytes": curve[-1][1], "curve": curve}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="overrides of the preset")
    parser.add_argument("--period", type=int)
    parser.add_argument("--momentum", type=float)
    parser.add_argument("--outer-lr", type=float)
    import torch._dynamo  # noqa: F401  (optimisers load it; once before the fork is quicker than four times)

    multiprocessing.start_processes(work, (parser.parse_args(),), SITES, start_method="fork")
