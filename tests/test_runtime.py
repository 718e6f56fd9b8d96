"""What the runtime promises whichever protocol runs: greetings, silence, stragglers and the farewell."""

import time
from collections import Counter
from random import Random

import pytest
from support import TOYS, at_each_turn, configure, simulator
from test_properties import check_every_batch_arrives

from mpifgm import Refusal, serial
from mpifgm.messages import Send
from mpifgm.runtime import messages as m
from mpifgm.runtime.coordinator import recording
from mpifgm.runtime.coordinator.hub import Hub, StallWatch
from mpifgm.runtime.drivers.simulator import Conditions
from mpifgm.runtime.node import Node, fingerprint
from mpifgm.sync.averager import Averager
from mpifgm.transport import wire
from mpifgm.transport.base import MemoryTransport, instant_network


def test_another_release_is_refused_at_its_first_frame():
    end = MemoryTransport(0, 2, print)
    end.inbox.append((1, serial.dumps((wire.Hello.code, 2, "a rank speaks mpifgm wire 2"))))
    with pytest.raises(Refusal, match="Rank 1 runs another release"):
        list(wire.Wire(end, m.ALL).receive())


def test_the_first_frame_names_the_wires_version():
    frames = []
    wire.Wire(MemoryTransport(1, 2, lambda *sent: frames.append(sent[2])), m.ALL).send([Send(0, m.Heartbeat())] * 2)
    assert [f"wire {wire.VERSION}".encode() in frame for frame in frames] == [True, False, False]


def test_a_frame_that_is_still_arriving_is_not_silence(monkeypatch):
    node, clock = Node(end := MemoryTransport(0, 2, print), False), iter([0, 500, 900, 1000])
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    before = [node.silence(1), node.silence(1)]
    end.pieces_from[1] += 1
    after = [node.silence(1), node.silence(1)]
    monkeypatch.undo()
    assert before + after == [0, 500, 0, 100]


def test_ranks_with_another_safe_function_or_graph_mean_another_run(tmp_path):
    graphs = {"a": "1 2\n2 3", "b": "1 2\r\n2 3\r\n", "c": "1 3\n2 3"}
    for name, edges in graphs.items():
        (tmp_path / name).write_text(edges)
    a, b, c = (fingerprint(configure(f"protocol.name=consensus protocol.graph={tmp_path / name}")) for name in graphs)
    assert a == b != c
    assert (
        len({fingerprint(configure(f"protocol.safe_function={f}")) for f in ("ball", "quadratic", f"{TOYS}:box")}) == 3
    )


def straggling(out, words):
    """How many ticks three fast sites take beside one that is ten times slower."""
    began_at = []

    def batch_time(site):
        if site == 1:
            began_at.append(sim.now)
        return 10.0 if site == 4 else 1.0

    sim = simulator(out, f"{words} stop.batches=240 checkpoint.every=0", 4, Conditions(batch_time, lambda _, to: 0.01))
    assert sim.run() == 0
    return began_at[59]


@pytest.mark.parametrize("words", ["protocol.name=periodic protocol.period=4", "", "sync.density=0.2 sync.max_lag=2"])
def test_with_a_quorum_fast_sites_do_not_wait_for_a_slow_one(tmp_path, words):
    assert straggling(tmp_path / "quorum", f"{words} sync.quorum=0.75") < 63 < straggling(tmp_path / "all", words)


def test_a_round_waits_out_its_grace(tmp_path):
    words = "protocol.name=periodic protocol.period=4"
    assert straggling(tmp_path / "a", f"{words} sync.quorum=0.75 sync.grace=1000") == straggling(tmp_path / "b", words)


@pytest.mark.parametrize("name", ["fgm", "gm", "periodic", "fda-linear"])
def test_a_late_drift_goes_into_a_later_round_once(out, monkeypatch, name):
    lateness, add, random = [], Averager.add, Random(0)
    monkeypatch.setattr(
        Averager, "add", lambda self, *drift, late=False, **how: lateness.append(late) or add(self, *drift, late, **how)
    )
    conditions = Conditions(lambda site: site, lambda sender, _: random.expovariate(1) * sender)
    check_every_batch_arrives(out, monkeypatch, name, 0, ("sync.quorum=0.5 checkpoint.every=0", 4, conditions))
    assert any(lateness), "no drift was late"


def test_a_run_that_gets_nowhere_ends_and_says_what_it_waits_for(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    watch, pieces = StallWatch(), Counter()

    def pass_time(seconds, batches=lambda: 7, long_frame=0):
        for _ in range(seconds // 10):
            now[0] += 10
            pieces[1] += 1 + long_frame
            watch.heard(1, m.Heartbeat(batches(), 0))
            if stall := watch.poll(40, True, pieces, lambda: "round 3 waits for site 1 to answer"):
                return stall
        return None

    assert not pass_time(1000, batches=lambda: int(now[0])) and not pass_time(1000, long_frame=50)
    assert "round 3 waits for site 1 to answer" in pass_time(500)


def test_a_slow_run_names_its_largest_cause():
    def advice(sites, merging, chose_to_wait=False, given_up=0):
        hub = Hub(instant_network(1 + len(sites))[0])
        hub.times["transfer"], hub.seconds_given_up = merging, given_up
        return recording.advice(hub, sites, chose_to_wait)

    assert advice({1: (9, 0.5, 0.5), 2: (9, 0.5, 0.5)}, 0) is None
    assert "site 2 is a straggler" in advice({1: (2, 0, 8), 2: (10, 0, 0), 3: (2, 0, 8)}, 0)
    assert "the link is slow" in advice({1: (5, 0, 5), 2: (5, 0, 5)}, 0.5)
    assert "the coordinator is busy" in advice({1: (5, 0, 5), 2: (5, 0, 5)}, 4.5)
    assert "wait for each step" in advice({1: (5, 4, 1), 2: (5, 4, 1)}, 0.5, chose_to_wait=True)
    assert "a site that was lost" in advice({1: (5, 0, 5), 2: (5, 0, 5)}, 0.5, given_up=4)


def test_a_folder_that_is_moved_under_a_run_is_called_so(tmp_path, capsys):
    sim = simulator(out := tmp_path / "run")

    def move():
        if sim.hub.members.batches > 30 and out.exists():
            out.rename(tmp_path / "elsewhere")
            sim.hub.claim.renew()

    at_each_turn(sim, move)
    assert sim.run() == 1 and "has been moved" in capsys.readouterr().err


@pytest.mark.parametrize("protocol", ["fgm", "gm"])
def test_a_round_of_known_length_takes_one_round_trip(out, protocol):
    words = f"sync.density=0.1 protocol.name={protocol} sync.max_lag=0 stop.batches=480 data.validation=0"
    sim, done_at = simulator(out, words, 2, Conditions(lambda site: 1.0, lambda sender, receiver: 50.0)), {}
    at_each_turn(sim, lambda: done_at.setdefault(sim.sites[0].batches // 80, sim.now))
    assert sim.run() == 0 and done_at[2] - done_at[1] == pytest.approx(10 * (8 + 100), rel=0.15)
