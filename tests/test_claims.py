"""What the protocols promise, on random walks in numpy. Messages take no time, as in the sources."""

import math
from collections import deque

import numpy as np
import pytest
from support import TESTS

from mpifgm.compression.dense import raw
from mpifgm.compression.segments import Segment
from mpifgm.compression.update import Capture, Update
from mpifgm.errors import ProtocolError
from mpifgm.protocols import PROTOCOLS, fda, fgm, rounds
from mpifgm.protocols.base import Setting
from mpifgm.protocols.pacing import Terms
from mpifgm.sync.averager import Averager
from mpifgm.sync.config import Sync

SIZE = 6
LAYOUT = [Segment("w", (SIZE,), "float32")]


class Walker:
    def __init__(self):
        self.anchor, self.drift = np.zeros(SIZE, np.float32), np.zeros(SIZE, np.float32)
        self.collected = np.zeros(SIZE)  # since the round began

    def drift_norm2(self):
        return float(self.drift @ self.drift)

    def vectors(self):
        return self.anchor, self.drift

    def peek(self):
        return Update({0: raw(self.drift.copy())} if self.drift.any() else {})

    def capture(self, batches=1, rate=None):
        taken = Capture(self.drift_norm2(), self.peek())
        self.collected, self.drift = self.collected + self.drift, self.drift * 0
        return taken

    def place(self, drift):
        self.drift = drift.tensors[0].values().copy() if drift.tensors else self.drift * 0

    def apply(self, step):
        self.anchor, self.collected = (
            self.anchor + (step.tensors[0].values() if step.tensors else 0),
            self.collected * 0,
        )

    def projection(self, direction):
        return (
            float(self.drift @ (v := direction.tensors[0].values()) / np.linalg.norm(v)) if direction.tensors else 0.0
        )

    def export(self, weight=1.0):
        return {0: self.anchor + self.drift}

    def adopt(self, state):
        self.anchor, self.drift = state[0].copy(), self.drift * 0


class Network:
    def __init__(self, name, sites, sync=None, **keys):
        definition = PROTOCOLS[name]
        sync = sync or Sync()
        config, setting = definition.config(**keys), Setting([1 / sites] * sites, max_lag=sync.max_lag)
        self.walkers = [Walker() for _ in range(sites)]
        self.merger = Averager(LAYOUT, sync, {0: np.zeros(SIZE, np.float32)})
        self.coordinator = definition.coordinator(config, setting, self.merger)
        self.sites = [definition.site(rank, config, setting, w) for rank, w in enumerate(self.walkers, 1)]
        self.machines, self.history = [self.coordinator, *self.sites], []
        self.settle([(machine.rank, send) for machine in self.machines for send in machine.start()])

    def settle(self, sends):
        queue = deque(sends)
        while queue:
            sender, (to, message) = queue.popleft()
            self.history.append((sender, to, message))
            queue.extend((to, send) for send in self.machines[to].handle(sender, message))

    def move(self, index, change):
        self.walkers[index].drift += np.asarray(change, np.float32)
        self.settle([(index + 1, send) for send in self.sites[index].after_batch()])

    def walk(self, seed, steps=400):
        random = np.random.default_rng(seed)
        pulls, rates = (
            random.normal(0, 0.03, (len(self.sites), SIZE)),
            random.dirichlet([1] * len(self.sites)),
        )
        for index in random.choice(len(self.sites), steps, p=rates):
            self.move(index, pulls[index] + random.normal(0, 0.08, SIZE))
            yield np.array([walker.collected + walker.drift for walker in self.walkers])


def variance(drifts):
    return ((drifts - drifts.mean(0)) ** 2).sum(1).mean()


CASES = pytest.mark.parametrize(("seed", "sites"), [(0, 1), (1, 2), (2, 4), (3, 7), (4, 16)])


@CASES
@pytest.mark.parametrize("name", ["dms", "gm"])
def test_while_no_site_violates_the_variance_is_at_most_the_threshold(name, seed, sites):
    network = Network(name, sites, threshold=0.5)
    assert max(map(variance, network.walk(seed))) <= 0.5
    assert network.coordinator.round > 0


def check_fgm_guarantee(seed, sites, safe_function, rebalance):
    network = Network("fgm", sites, threshold=0.5, safe_function=safe_function, rebalance=rebalance, cutoff=0.02)
    for drifts in network.walk(seed):
        assert np.linalg.norm(drifts.mean(0)) <= math.sqrt(0.5) + 1e-6
        if safe_function == "quadratic" and rebalance == "off":
            assert variance(drifts) <= 0.5
        coordinator = network.coordinator
        assert sum(site.counter for site in network.sites) == coordinator.counter <= sites
        assert coordinator.own_term + sum(site._value(1) for site in network.sites) > 0
    return network


@CASES
@pytest.mark.parametrize("rebalance", ["off", "safe"])
@pytest.mark.parametrize("safe_function", ["ball", "quadratic"])
def test_fgm_keeps_psi_positive_and_the_mean_model_in_the_ball(safe_function, rebalance, seed, sites):
    network = check_fgm_guarantee(seed, sites, safe_function, rebalance)
    assert network.coordinator.round + network.coordinator.rebalances > 0
    increments = [(m.round, m.subround) for *_, m in network.history if isinstance(m, fgm.Increment)]
    assert max(map(increments.count, increments)) <= sites + 1


def test_the_guarantee_fails_if_the_quantum_is_too_large(monkeypatch):
    start = fgm.FgmCoordinator._start_subround
    monkeypatch.setattr(fgm.FgmCoordinator, "_start_subround", lambda self, psi: start(self, 3 * psi))
    with pytest.raises(AssertionError):
        check_fgm_guarantee(2, 4, "ball", "off")


@pytest.mark.parametrize("mode", ["safe", "published"])
def test_psi_after_a_rebalance(mode):
    network, checked = Network("fgm", 4, threshold=0.5, rebalance=mode, cutoff=0.02), 0
    for _ in network.walk(2):
        balance = math.sqrt(network.merger.balance_norm2())
        expected = 4 * math.sqrt(0.5) - sum(math.sqrt(walker.drift_norm2()) for walker in network.walkers)
        psi = network.coordinator.own_term + sum(site._value(1) for site in network.sites)
        assert psi == pytest.approx(expected - balance * (mode == "safe"), abs=1e-5)
        checked += balance > 0
    assert checked


def test_a_round_leaves_everyone_at_the_mean_of_the_sites_that_moved():
    network = Network("fgm", 3, threshold=1.0)
    network.move(0, [0, 0.2, 0, 0, 0, 0])
    network.move(1, [9, 0, 0, 0, 0, 0])
    assert all(walker.anchor[:2].tolist() == pytest.approx([4.5, 0.1]) for walker in network.walkers)
    assert [m.update for sender, _, m in network.history if isinstance(m, rounds.Drift) and sender == 3] == [Update()]


def test_outer_momentum_is_nesterovs_and_stays_out_of_the_final_step():
    network = Network("periodic", 1, Sync(momentum=0.5, outer_lr=0.8), period=1)
    network.move(0, [1] * SIZE)
    network.move(0, [1] * SIZE)
    network.walkers[0].drift += 1
    network.settle([(0, send) for send in network.coordinator.conclude()])
    assert network.walkers[0].anchor[0] == pytest.approx(0.8 * (1 + 0.5) + 0.8 * (1 + 0.5 * 1.5) + 1)


def test_the_order_of_arrival_changes_no_bit_and_old_rounds_do_not_count():
    drifts, results = np.random.default_rng(0).normal(0, 10.0 ** np.arange(5)[:, None], (5, SIZE)), set()
    for seed in range(8):
        coordinator = Network("fgm", 5, threshold=1.0).coordinator
        coordinator.collect()
        for index in np.random.default_rng(seed).permutation(5):
            coordinator.handle(int(index) + 1, rounds.Drift(0, 1, 1.0, Update({0: raw(drifts[index].astype("f4"))})))
        results.add(coordinator.merger.anchor[0].tobytes())
        assert coordinator.handle(1, fgm.Increment(0, 1, 99)) == [] and coordinator.counter == 0
    assert len(results) == 1


def test_dms_balances_a_violator_with_as_few_sites_as_will_do():
    network = Network("dms", 8, threshold=1.0)
    network.move(0, [2.5, 0, 0, 0, 0, 0])
    assert sorted(walker.drift[0] for walker in network.walkers) == pytest.approx([0] * 5 + [2.5 / 3] * 3)
    assert (network.coordinator.round, network.coordinator.subrounds) == (0, 1)


def test_an_illegal_message_names_the_state_the_sender_and_itself():
    with pytest.raises(ProtocolError, match="rank 0, in round 0, cannot take Zeta from rank 2"):
        Network("fgm", 2, threshold=1.0).coordinator.handle(2, fgm.Zeta(0, 1, 0.5))


def test_the_linear_fda_estimate_is_never_below_the_variance():
    random = np.random.default_rng(0)
    for _ in range(300):
        drifts, direction = random.normal(random.normal(0, 2, 9), 1, (5, 9)), random.normal(size=9)
        direction = drifts.mean(0) if random.random() < 0.2 else direction
        probes = [(drift @ drift, drift @ direction / np.linalg.norm(direction)) for drift in drifts]
        assert fda.variance_estimate(probes) >= variance(drifts) - 1e-9


TRACED = {
    "fgm": {"threshold": 1.0, "rebalance": "safe"},
    "dms": {"threshold": 1.0},
    "gm": {"threshold": 1.0},
    "periodic": {"period": 2},
    "async": {"period": 2},
    "fda": {"threshold": 1.0},
    "consensus": {"period": 2, "iterations": 1},
}


def trace(name):
    network = Network(name, 2, **TRACED[name])
    for index, change in ((0, 0.75), (1, -0.5), (0, 0.75), (1, -0.5)):
        network.move(index, [change] + [0] * (SIZE - 1))
    for site in network.sites:
        network.settle([(site.rank, send) for send in site.rest(True)])
    network.settle([(0, send) for send in network.coordinator.conclude()])

    def text(value):
        value = value.tensors if isinstance(value, Update) else value
        if isinstance(value, Terms):
            return f"({value.threshold:g}, {value.patience})"
        if isinstance(value, dict):
            return str([f"{np.ravel(v if isinstance(v, np.ndarray) else v[1])[0]:g}" for v in value.values()])
        return f"{value:g}"

    def fields(message):
        return " ".join(f"{key}={text(value)}" for key, value in vars(message).items() if key != "is_final")

    return "".join(f"{a} -> {b} {type(m).__name__} {fields(m)}".rstrip() + "\n" for a, b, m in network.history)


@pytest.mark.parametrize("name", TRACED)
def test_the_exchange_is_the_recorded_one(name):
    """After a deliberate change, write `trace(name)` to the file and read the difference."""
    assert trace(name) == (TESTS / "traces" / f"{name}.txt").read_text()


@pytest.mark.parametrize(("turn", "expected"), [(1, 1 + 0.5 * 1.5), (-1, -1)])
def test_the_cautious_outer_step_takes_momentum_only_while_the_sites_keep_their_direction(turn, expected):
    network = Network("periodic", 1, Sync(momentum=0.5, cautious=True), period=1)
    network.move(0, [1] * SIZE)
    network.move(0, [turn] * SIZE)
    assert network.walkers[0].anchor[0] == pytest.approx(1 + expected)
