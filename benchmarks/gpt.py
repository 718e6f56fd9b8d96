"""The `gpt` preset's long run on 4 sites, and the example loop on four corpora, against DDP.

preset    on --text: DDP's arithmetic in one process, then mpifgm with nothing set
muon      on --text: DDP's arithmetic under Muon, at three learning rates
corpora   examples/gpt_loop.py with no arguments: in one process on all four batches, and under mpirun
"""

import argparse
import functools
import tempfile

import torch
from harness import EXAMPLES, Ledger, Result, parser, script, train
from suite.training import Muon

import mpifgm
from mpifgm import config as configs
from mpifgm.data.source import Source
from mpifgm.data.stream import held_out_batches
from mpifgm.data.text.reader import Text
from mpifgm.learning.learners import build_learner
from mpifgm.learning.scoring import evaluate
from mpifgm.runtime.shared_model import initial_module

LEDGER, SITES = Ledger("gpt"), 4


def ddp(text: str, seed: int, muon_rate: float | None = None) -> Result:
    """One model trains on all the sites' batches. The preset's rate is DDP's best of 0.001, 0.002 and 0.004."""
    torch.set_num_threads(1)
    keys = [f"optimizer.lr={muon_rate}"] if muon_rate else []
    config = configs.load("gpt", [f"data.path={text}", f"seed={seed}", *keys])
    sources = [Source(config.data, seed, rank, SITES) for rank in range(SITES + 1)]
    schema = Text.agree({1: sources[1].summary()}, config.data)
    streams, steps = [source.stream(schema) for source in sources[1:]], config.stop.batches // SITES
    learner = build_learner(initial_module(config, schema), config.model, config.optimizer)
    if muon_rate:
        give_the_blocks_to_muon(learner.module, learner.optimizer)
    for number in range(steps):
        x, y = map(torch.cat, zip(*(stream.batch(number) for stream in streams), strict=True))
        learner.train(x, y, number, (0, steps), (seed,))
    return {"loss": evaluate(learner.module, learner.loss, held_out_batches(sources[0].held_out(schema), 0)).mean_loss}


def give_the_blocks_to_muon(model: torch.nn.Module, adam: torch.optim.Optimizer) -> None:
    """Muon then steps after each step of `adam`, at the same learning rate."""
    matrices = [weights for weights in model.blocks.parameters() if weights.ndim == 2]
    (group,), muon = adam.param_groups, Muon(matrices, {})
    group["params"] = [weights for weights in group["params"] if weights not in set(matrices)]

    def step(*_: object) -> None:
        muon.param_groups[0]["lr"] = group["lr"]
        muon.step()
        muon.zero_grad()

    adam.register_step_post_hook(step)


def muon(options: argparse.Namespace) -> None:
    for rate in (4e-3, 2e-3, 8e-3):
        LEDGER.measure(f"ddp muon lr={rate} seed=0", functools.partial(ddp, options.text, 0, rate))


def preset(options: argparse.Namespace) -> None:
    for seed in options.seeds:
        LEDGER.measure(f"ddp seed={seed}", functools.partial(ddp, options.text, seed))
        words = f"gpt seed={seed} threads=1 evaluation.every=0 --sites {SITES} --simulate"
        LEDGER.measure(f"mpifgm nothing set seed={seed}", functools.partial(train, words, options.text))


def corpora(options: argparse.Namespace) -> None:
    def joined() -> Result:
        with tempfile.TemporaryDirectory() as out:
            return script(SITES + 1, EXAMPLES / "gpt_loop.py", "--out", out)[0][0] | mpifgm.Run(out).summary()["sync"]

    LEDGER.measure("corpora ddp", lambda: script(1, EXAMPLES / "gpt_loop.py", "--batch-size", 16)[0][0])
    LEDGER.measure("corpora mpifgm", joined)


PARTS = {"preset": preset, "muon": muon, "corpora": corpora}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--text", help="a UTF-8 file")
    command_line.add_argument("--seeds", type=int, nargs="+", default=[0])
    chosen = command_line.parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
