"""Sites with their own data: what each gets and gains, local layers, next month's run, and the guard."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from churn import Churn
from support import TOYS, at_each_turn, cli, simulate, simulator, together, wait_until, weights
from test_guard import digits_site, hits
from test_serving import cluster  # noqa: F401

import mpifgm
from mpifgm.data.source import Source
from mpifgm.report.page import write_report
from mpifgm.runtime.drivers.simulator import Conditions

pytestmark = pytest.mark.slow


def patients(rows, seed, flipped=False, wards="ab"):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3)).round(4)
    ill = (x[:, 0] + x[:, 1] + 0.3 * random.normal(size=rows) > 0) != flipped
    return pd.DataFrame(x, columns=list("uvw")).assign(
        ward=random.choice(list(wards), rows), ill=np.where(ill, "yes", "no")
    )


def tables(folder, *frames):
    for site, frame in enumerate(frames, 1):
        frame.to_csv(folder / f"{site}.csv", index=False)
    return f"data.name=table data.path={folder}/{{site}}.csv model.hidden=16"


def test_each_site_counts_by_its_examples_and_is_told_what_it_gained(tmp_path, out, capsys):
    run = simulate(out, f"{tables(tmp_path, patients(900, 1), patients(150, 2))} stop.batches=350", 2)
    large, small = run.summary()["by_site"]
    assert large["batches"] / small["batches"] == pytest.approx(large["examples"] / small["examples"], rel=0.05)
    assert all(site["metrics"]["auc"] > 0.9 and site["alone"]["metrics"]["auc"] > 0.85 for site in (large, small))
    assert large["bytes"] + small["bytes"] == pytest.approx(run.summary()["bytes_total"], rel=0.02)
    assert "of 2 sites gained" in capsys.readouterr().err and len(run.table("evaluations")) > 5
    page = write_report([run], tmp_path / "report.html")[0].read_text()
    assert page.index("AUC alone") < page.index('alt="Validation"') < page.index("Bytes by kind")
    assert "prequential" not in page


def test_a_local_head_serves_sites_whose_labels_mean_different_things(tmp_path, out):
    words = tables(tmp_path, patients(400, 1), patients(400, 2, flipped=True))
    last = list(weights(simulate(tmp_path / "plain", words, 2).path))[-1].partition(".")[0]
    summary = simulate(out, f'{words} stop.batches=300 local=["{last}.*"]', 2).summary()
    assert all(site["accuracy"] > 0.85 for site in summary["by_site"])
    assert not any(name.startswith(f"{last}.") for name in weights(out))
    ours, theirs = (mpifgm.load(out, site).predict(tmp_path / "1.csv")["prediction"] for site in (1, 2))
    assert (ours != theirs).mean() > 0.8
    with pytest.raises(mpifgm.Refusal, match="Name a site"):
        mpifgm.load(out)


def test_next_months_run_starts_from_the_model_and_holds_out_no_row_that_was_trained_on(tmp_path, capsys, monkeypatch):
    seen, stream = [], Source.stream

    def noted(source, *how):
        batches, u = stream(source, *how), pd.read_csv(tmp_path / "1.csv")["u"].to_numpy()
        seen.append((set(u[source._rows]), set(u[source._held_rows])))
        return batches

    monkeypatch.setattr(Source, "stream", noted)
    old = patients(300, 1).drop_duplicates("u")
    first = simulate(tmp_path / "first", words := tables(tmp_path, old), 1)
    new = patients(300, 2, wards="abc").assign(ill=lambda rows: rows["ill"].where(rows["w"] < 1, "unclear"))
    tables(tmp_path, pd.concat([old, new]).drop_duplicates("u").sample(frac=1, random_state=0))
    assert simulator(first.path, f"{words} stop.batches=200", 1).run() == 2 and "model.init" in capsys.readouterr().err
    later = f"{words} model.init={first.path} data.holdout=0.4 stop.batches=1 optimizer.lr=1e-9"
    before, after = mpifgm.load(first.path), mpifgm.load(simulate(tmp_path / "second", later, 1).path)
    assert len(seen[-1][1]) > 80 and not seen[0][0] & seen[-1][1]
    assert after.classes == [*before.classes, "unclear"]
    old.to_csv(tmp_path / "old.csv", index=False)
    same = after.predict(tmp_path / "old.csv")["prediction"] == before.predict(tmp_path / "old.csv")["prediction"]
    assert same.mean() > 0.95


@pytest.mark.parametrize("slip", ["yes.", "'yes'"])
@pytest.mark.parametrize("in_one_file", [True, False])
def test_a_label_with_a_stray_mark_is_refused(tmp_path, out, capsys, slip, in_one_file):
    second = patients(100, 2).replace("yes", slip)
    words = tables(tmp_path, patients(100, 1), pd.concat([second, patients(50, 3)]) if in_one_file else second)
    assert simulator(out, words, 2).run() == 2 and "differ only in punctuation" in capsys.readouterr().err


@pytest.mark.parametrize("rates", ["auto", "uniform"])
def test_a_fast_site_with_little_data_waits_for_the_others(tmp_path, out, rates):
    words = f"{tables(tmp_path, patients(1000, 1), patients(250, 2))} stop.batches=500 data.rates={rates}"
    sim = simulator(out, words, 2, Conditions(lambda site: 3 - site))
    behind = []
    at_each_turn(sim, lambda: sim.sites[1].done and behind.append(sim.sites[0].batches))
    assert sim.run() == 0 and behind[0] > 0.85 * sim.sites[0].batches


def test_a_site_that_finishes_early_all_the_same_is_named(tmp_path, out, capsys):
    words = (
        f"{tables(tmp_path, patients(200, 1), patients(200, 2))} stop.batches=400 sync.quorum=0.5 data.rates=uniform"
    )
    simulate(out, words, 2, Conditions(lambda site: site**2))
    assert "site 1 finished after 200 batches" in capsys.readouterr().err


def test_a_fast_script_of_unknown_length_is_not_forgotten_where_the_sites_data_is_unlike(out, capsys):
    sites = [digits_site(0, digits=lambda _: range(5)), digits_site(1, digits=lambda _: range(5, 10))]
    assert hits(together(out, sites, 400, Conditions(lambda number: 3**number))).mean() > 0.8
    assert "finished after" not in capsys.readouterr().err


def test_every_site_ends_with_a_folder_that_is_a_run_and_one_that_was_away_fetches_it(tmp_path, out):
    words = f"{tables(tmp_path, *(patients(300, site) for site in range(3)))} stop.batches=300"
    assert Churn(out, words, 3, [(100, "kill", 3)]).run() == 0
    assert not (out / "site-3/model.safetensors").exists() and Churn(out, words, 3, first=[3]).run() == 0
    for site in (1, 2, 3):
        own = weights(out / f"site-{site}")
        assert all(torch.equal(values, own[name]) for name, values in weights(out).items())
        assert len(mpifgm.load(out / f"site-{site}").predict(tmp_path / "1.csv")) == 300
        assert [row["site"] for row in mpifgm.Run(out / f"site-{site}").summary()["by_site"]] == [site]
    assert write_report([mpifgm.Run(out / "site-1")], tmp_path / "site.html")


def test_status_shows_each_sites_score_and_a_moved_folder_is_called_so(cluster):  # noqa: F811
    cluster.invite("a")
    serve = cluster.serve(f"demo data.name={TOYS}:blobs stop.batches=1000000 evaluation.every=50 threads=1")
    cluster.connect("a", f"data.name={TOYS}:blobs")
    wait_until(
        lambda: cluster.batches(1) and "loss" in json.loads((cluster.out / "status.json").read_text())["sites"][0]
    )
    assert "accuracy" in cli("status", cluster.out).stdout
    shutil.move(cluster.out, cluster.root / "elsewhere")
    assert serve.wait(30) == 1 and "has been moved" in cluster.said() and "revoked" not in cluster.said()


def test_the_best_model_is_not_one_from_before_a_hard_site_joined(tmp_path, out):
    words = f"{tables(tmp_path, patients(300, 1), patients(300, 2), patients(600, 3, flipped=True))} stop.batches=600"
    assert Churn(out, words, 3, [(200, "start", 3)], first=[1, 2]).run() == 0
    events = mpifgm.Run(out).table("events")
    assert (events.query("kind == 'kept'")["batches"] >= 200).all() and len(events.query("kind == 'joined'")) == 3


def test_pacing_goes_on_when_one_site_has_finished_and_another_is_lost(tmp_path, out, runners):
    words = f"{tables(tmp_path, *(patients(300, site) for site in range(4)))} stop.batches=600"
    sim = Churn(out, words, 4, [(120, "kill", 3)])

    def end_one():
        if sim.hub.members.batches > 40 and sim.sites[0].phase.allows("run out"):
            runners[1]._run_out()

    at_each_turn(sim, end_one)
    assert sim.run() == 0 and mpifgm.Run(out).summary()["batches"] == 600


def test_local_layers_carry_over_and_renumbered_rows_stay_held_out(tmp_path):
    frames = [patients(300, 1), patients(300, 2, flipped=True)]
    words = tables(tmp_path, *(frame.reset_index(names="id") for frame in frames)) + ' local=["fc2"]'
    first = simulate(tmp_path / "first", f"{words} stop.batches=200", 2)
    tables(tmp_path, *(frame[::-1].reset_index(drop=True).reset_index(names="id") for frame in frames))
    second = simulate(tmp_path / "second", f"{words} model.init={first.path} stop.batches=2 optimizer.lr=1e-9", 2)
    before, after = ([site["loss"] for site in run.summary()["by_site"]] for run in (first, second))
    assert after == pytest.approx(before, rel=1e-3)


def test_a_site_whose_local_layers_were_never_saved_is_not_handed_an_untrained_model(tmp_path, out, capsys):
    words = f'{tables(tmp_path, patients(300, 1), patients(300, 2))} local=["fc2"]'
    assert Churn(out, words, 2, [(40, "kill", 2)]).run() == 0 and Churn(out, words, 2, first=[2]).run() == 2
    assert "has no model" in capsys.readouterr().err and not (out / "site-2/model.safetensors").exists()
