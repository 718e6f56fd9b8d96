"""Each feature works alone, and the faults are where two meet. So every pair of features meets here once.

The pairs with sites of several ranks need real processes, and are in test_groups.py.
"""

import pytest
from allpairspy import AllPairs
from churn import Churn
from support import TOYS, at_each_turn, simulator
from test_churn import CODECS, same_at_all_sites

import mpifgm
from mpifgm.runtime.site.runner import SiteRunner

MODELS = ["batchnorm", "embedding", "bf16", "frozen"]
TRANSPORTS, TIMINGS = ["launched", "dialling"], ["free", "lockstep", "serial"]
EVENTS = ["resume", "late", "lost", "early"]


def is_possible(row):
    """Only a site that dials in can be late, and only under the free timing."""
    return "late" not in row or not {"launched", "lockstep", "serial"} & set(row)


CASES = [tuple(row) for row in AllPairs([EVENTS, list(CODECS), MODELS, TRANSPORTS, TIMINGS], filter_func=is_possible)]
CASES += [("late", codec, model, "dialling", "free") for codec, model in zip(CODECS, MODELS, strict=True)]


@pytest.mark.parametrize(("event", "codec", "model", "transport", "timing"), CASES)
def test_a_run_learns_and_ends_with_one_model(out, runners, monkeypatch, event, codec, model, transport, timing):
    words = f"{CODECS[codec]} timing={timing} model.name={TOYS}:of_kind model.args.kind={model} fault_tolerance=true"
    words += f" data.name={TOYS}:stream data.test_path={TOYS}:blobs stop.batches=240"
    words += " data.args.lengths=[200,9,200]" if event == "early" else ""

    def start():
        if transport == "launched":
            return simulator(out, words)
        return Churn(
            out, words, 3, [(60, "start", 2)] if event == "late" else (), first=[1, 3] if event == "late" else None
        )

    sim, after_batch = start(), SiteRunner.after_batch

    def watched(runner, *scores):
        if event == "resume" and sim.hub.members.batches >= 60:
            sim.hub.request = mpifgm.runtime.messages.Request("SIGUSR1", True)
        after_batch(runner, *scores)

    def lose_one():
        if event == "lost" and 2 in sim.running and sim.sites[1].batches >= 20:
            sim.running.pop(2).close()
            sim.sites[1].close("failed", "killed")
            sim.hub.drop(2, "has died")

    at_each_turn(sim, lose_one)
    with monkeypatch.context() as patch:
        patch.setattr(SiteRunner, "after_batch", watched)
        assert sim.run() == (75 if event == "resume" else 0)
    if event == "resume":
        for node in sim.sites:
            node.close("failed", "killed")
        assert start().run() == 0
    assert mpifgm.Run(out).summary()["accuracy"] > 0.85
    assert same_at_all_sites(out, runners, [1, 3] if event == "lost" else [1, 2, 3])
