"""Interrupting, resuming and extending, in the simulator."""

import socket
import threading

import pytest
from support import PROTOCOLS, TOYS, at_each_turn, same_model, simulate, simulator
from test_properties import rough_conditions

import mpifgm
from mpifgm.config import MAY_CHANGE
from mpifgm.records import files, live
from mpifgm.runtime import signals
from mpifgm.runtime.site.runner import SiteRunner


@pytest.fixture
def run_until(monkeypatch):
    """Runs until site 1 has trained `batch` batches, then signals that site alone, or fails it."""

    def run(out, words, batch, sites=3, crash=False, conditions=None):
        after_batch = SiteRunner.after_batch

        def watched(runner, *scores):
            node = runner.node
            if node.rank == 1 and node.batches + 1 >= batch:
                if crash:
                    node.log.flush()
                    raise OSError("the power is off")
                node.request_end("SIGUSR1", interrupt=True)
            after_batch(runner, *scores)

        with monkeypatch.context() as patch:
            patch.setattr(SiteRunner, "after_batch", watched)
            assert simulator(out, words, sites, conditions).run() == (1 if crash else 75)

    return run


def batches_logged(out):
    return {rank: table["batch"].tolist() for rank, table in mpifgm.Run(out).table("batches").groupby("rank")}


@pytest.mark.parametrize(("name", "delay"), [*((name, 2) for name in PROTOCOLS), ("awkward", 0), ("budget", 0)])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, run_until, name, delay):
    extra = {
        "awkward": f"data.name={TOYS}:blobs model.name={TOYS}:Awkward sync.bits=4",
        "budget": "sync.budget=300kB",
    }
    words = f"{(PROTOCOLS | extra)[name]} timing=lockstep network.delay={delay} data.rates=[3,2,1]"
    unbroken = simulate(tmp_path / "unbroken", words).summary()
    for batch in (9, 37):
        run_until(tmp_path / "broken", words, batch)
    assert mpifgm.Run(tmp_path / "broken").summary()["status"] == "interrupted"
    resumed = simulate(tmp_path / "broken", words).summary()
    assert same_model(tmp_path / "unbroken", tmp_path / "broken")
    assert all(resumed[key] == unbroken[key] for key in ("rounds", "bytes_up", "bytes_peer", "prequential_accuracy"))
    assert batches_logged(tmp_path / "broken") == batches_logged(tmp_path / "unbroken")


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_free_run_resumes_with_messages_in_flight_and_can_be_extended(out, run_until, name):
    for batch in (5, 17):
        run_until(out, PROTOCOLS[name], batch, conditions=rough_conditions(batch)[2])
    simulate(out, PROTOCOLS[name])
    run = simulate(out, f"{PROTOCOLS[name]} stop.batches=150")
    assert batches_logged(out) == dict.fromkeys((1, 2, 3), list(range(1, 51)))
    assert run.config["data"].get("drift_at", 60) == 60


@pytest.mark.parametrize("timing", ["timing=serial", "timing=lockstep network.delay=3"])
def test_a_deterministic_run_can_be_extended(out, timing):
    simulate(out, timing)
    assert simulate(out, f"{timing} stop.batches=180").summary()["batches"] == 180


def test_after_a_crash_no_row_is_repeated(tmp_path, run_until):
    run_until(tmp_path / "a", "timing=lockstep", 10)
    run_until(tmp_path / "a", "timing=lockstep", 30, crash=True)
    crashed = mpifgm.Run(tmp_path / "a").summary()
    resumed, unbroken = (simulate(tmp_path / name, "timing=lockstep").summary() for name in "ab")
    assert same_model(tmp_path / "a", tmp_path / "b") and batches_logged(tmp_path / "a") == batches_logged(
        tmp_path / "b"
    )
    assert crashed["status"] == "failed" and resumed["bytes_up"] > unbroken["bytes_up"]


def test_a_handler_only_sets_a_flag(out):
    signals.note(10, None)
    assert simulator(out).run() == 75 and mpifgm.Run(out).summary()["stop_reason"] == "SIGUSR1"


@pytest.mark.parametrize("rank", [0, 2])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, run_until, capsys, rank):
    for batch in (10, 20):
        run_until(tmp_path / "a", "timing=lockstep", batch)
    newest = tmp_path / f"a/checkpoints/1000001.rank-{rank}.ckpt"
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    assert same_model(
        simulate(tmp_path / "a", "timing=lockstep").path, simulate(tmp_path / "b", "timing=lockstep").path
    )
    assert f"checkpoint 1000001 is damaged or missing at rank {rank}" in capsys.readouterr().err
    assert batches_logged(tmp_path / "a") == batches_logged(tmp_path / "b")


@pytest.mark.parametrize("name", ["fgm", "consensus", "elm-exact", "elm-average"])
@pytest.mark.parametrize("sites", [2, 5])
def test_another_number_of_sites_continues_from_the_shared_model(out, run_until, capsys, name, sites):
    words = f"{PROTOCOLS[name]} model.hidden=64 stop.batches=300"
    run_until(out, words, 97)
    summary = simulate(out, words, sites).summary()
    assert (summary["batches"], summary["sites"]) == (300, sites) and summary["accuracy"] > 0.8
    assert "Not kept" in capsys.readouterr().err


def test_the_shared_model_comes_from_a_site_that_still_has_it(out, run_until):
    words = "protocol.name=consensus model.hidden=64 stop.batches=300"
    run_until(out, words, 97)
    next(out.glob("checkpoints/*.rank-1.ckpt")).unlink()
    assert simulate(out, words).summary()["accuracy"] > 0.9


def test_an_extension_cannot_break_the_budget(out):
    statuses = [simulator(out, f"sync.budget=150kB stop.batches={120 + 60 * n}").run() for n in range(5)]
    assert statuses[0] == 0 and statuses[-1] == 2 and mpifgm.Run(out).summary()["bytes_total"] <= 150_000


def test_a_finished_run_is_only_reported_and_another_config_is_refused(out, capsys):
    simulate(out)
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert simulator(out, "threads=2").run() == 0 and "has finished already" in capsys.readouterr().err
    assert simulator(out, "seed=1").run() == 2 and "seed = 0, not 1" in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


def test_a_folder_is_claimed_once(out, capsys):
    first = live.Claim(out, 0)
    with pytest.raises(mpifgm.Refusal, match="in use"):
        live.Claim(out, 0)
    assert simulator(out).run() == 2 and "in use by a job" in capsys.readouterr().err
    first.release()
    simulate(out)


def test_a_claim_from_another_host_is_live_while_it_is_renewed(out, monkeypatch):
    held = live.Claim(out, 0)
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    threading.Timer(0.2, held.renew).start()
    with pytest.raises(mpifgm.Refusal, match="in use"):
        live.next_attempt(out, -1)
    monkeypatch.setattr(live, "_UNRENEWED_SECONDS", 0.1)
    assert live.next_attempt(out, -1) == 1


def test_a_users_files_are_not_overwritten(tmp_path):
    (tmp_path / "config.toml").write_text("# mine")
    assert simulator(tmp_path).run() == 2 and (tmp_path / "config.toml").read_text() == "# mine"


def test_a_full_disk_leaves_readable_logs(out, monkeypatch, capsys, run_until):
    run_until(out, "", 10)
    with monkeypatch.context() as patch:
        patch.setattr(files, "_HEADROOM", 1 << 62)
        assert simulator(out).run() == 1 and "No space left" in capsys.readouterr().err
    assert simulate(out).summary()["batches"] == 120


@pytest.mark.parametrize(
    "name", ["fgm-safe", "fgm-compressed", "fgm-sparse", "dms", "periodic", "async", "fda-linear", "elm-exact"]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_site_may_be_lost_at_any_moment(out, name, seed):
    words, _, conditions = rough_conditions(seed + len(name))
    sim = simulator(out, f"{PROTOCOLS[name]} {words} data.rates=uniform fault_tolerance=true", 4, conditions)

    def lose_one():
        if 2 in sim.running and sim.sites[1].batches >= 3 + 9 * seed:
            sim.running.pop(2).close()
            sim.sites[1].close("failed", "killed")
            sim.hub.drop(2, "has died")

    at_each_turn(sim, lose_one)
    assert sim.run() == 0
    assert mpifgm.Run(out).summary()["lost_sites"] == [2] and [site.batches for site in sim.sites[::2]] == [
        30,
        30,
    ]


CHANGES = {
    "stop.": "stop.seconds=1000 stop.accuracy=1",
    "checkpoint.": "checkpoint.every=0",
    "site_timeout": "site_timeout=50",
    "device": "device=auto",
    "threads": "threads=2",
    "save": "save=trained",
    "tensorboard": "tensorboard=true",
    "sync.grace": "sync.grace=1",
    "sync.link": "sync.link=10kbit",
    "sync.saving": "sync.saving=300",
}


@pytest.mark.parametrize("model", ["model.hidden=32", "model.hidden=16"])
@pytest.mark.parametrize("key", MAY_CHANGE)
def test_every_key_that_may_change_may_be_set_and_removed_again(out, run_until, key, model):
    words = f"{model} stop.batches=240"
    run_until(out, words, 13, conditions=rough_conditions(1)[2])
    run_until(out, f"{words} {CHANGES[key]}", 45, conditions=rough_conditions(2)[2])
    assert simulate(out, words).summary()["accuracy"] > 0.8


def test_a_saving_that_is_set_on_a_resume_does_not_spend_what_was_left_before(out):
    words = "model.hidden=2048 evaluation.every=0"
    before = simulate(out, f"{words} stop.batches=200", 2).summary()
    after = simulate(out, f"{words} stop.batches=800 sync.saving=1000", 2).summary()
    assert 2 * after["parameters"] * 600 / (after["bytes_total"] - before["bytes_total"]) > 750
