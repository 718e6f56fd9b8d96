"""What leaves a site, and what differential privacy has spent."""

import json
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from churn import Churn
from opacus.accountants import PRVAccountant
from PIL import Image
from support import ROOT, TOYS, mpirun, same_model, simulate, simulator
from test_consortium import patients, tables
from test_serving import cluster  # noqa: F401

import mpifgm
from mpifgm import config as configs
from mpifgm import serial
from mpifgm.config import PrivacyConfig
from mpifgm.data.config import DataConfig
from mpifgm.data.table.reader import Table
from mpifgm.errors import ProtocolError
from mpifgm.privacy.ledger import Ledger
from mpifgm.privacy.training import PrivateTraining
from mpifgm.protocols import PROTOCOLS
from mpifgm.runtime.messages import Fetch, Progress
from mpifgm.runtime.site import consent
from mpifgm.runtime.site.disclosure import CATEGORIES, Gate, in_words
from mpifgm.runtime.site.group.collectives import RankInfo, open_store
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.settings import flatten
from mpifgm.transport.base import MemoryTransport

MARK = "zqxmark"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def marked(rows=200):
    frame = patients(rows, 1)
    frame.insert(0, "name", [f"{MARK} name {row}" for row in range(rows)])
    frame.loc[:2, "ward"], frame.loc[3:4, "ill"] = f"{MARK}-ward", f"{MARK}-class"
    return frame


FILES = {
    "as it should be": (marked(), "", 0),
    "free text last": (marked().assign(note=lambda rows: rows["name"]), "", 2),
    "a word among numbers": (
        marked().astype({"u": object}).assign(u=lambda f: f["u"].where(f.index != 9, MARK)),
        "",
        None,
    ),
    "a misspelt label": (marked().assign(ill=lambda f: np.where(f.index % 2, f"{MARK}.", MARK)), "", 2),
    "no such label": (marked(), "data.label=other", 2),
    "a model that fails": (marked(), "optimizer.name=sgd optimizer.lr=1e30", 1),
}


@pytest.fixture
def frames(monkeypatch):
    """All that the sites send."""
    sent, send = [], MemoryTransport.send
    monkeypatch.setattr(
        MemoryTransport, "send", lambda end, to, frame: (end.rank and sent.append(frame), send(end, to, frame))
    )
    return sent


def at_the_coordinator(out):
    files = [
        path
        for path in out.rglob("*")
        if path.is_file() and "rank-1" not in path.name and "site-" not in str(path.relative_to(out))
    ]
    return b"".join(path.read_bytes() for path in files)


@pytest.mark.parametrize("case", FILES)
def test_a_marker_in_any_field_of_a_table_stays_at_the_site(tmp_path, out, frames, case):
    frame, words, expected = FILES[case]
    status = simulator(out, f"{tables(tmp_path, frame)} {words}", 1).run()
    assert status == expected or expected is None
    assert frames and MARK.encode() not in (b"".join(frames) + at_the_coordinator(out)).lower()


def test_a_rare_folder_and_a_files_name_stay_at_the_site_and_what_was_told_is_recorded(tmp_path, out, frames):
    for folder, count in (("cats", 12), ("dogs", 12), (MARK, 2)):
        (tmp_path / "1" / folder).mkdir(parents=True)
        for number in range(count):
            Image.new("L", (8, 8), 10 * number).save(tmp_path / "1" / folder / f"{MARK}-{number}.png")
    assert Churn(out, f"data.name=images data.path={tmp_path}/{{site}} data.image_size=8 stop.batches=8", 1).run() == 0
    told = json.loads((out / "site-1/disclosed.json").read_text())
    assert list(told["data"]["classes"]) == ["cats", "dogs"] and "final_scores" in told
    assert MARK.encode() not in b"".join(frames) + at_the_coordinator(out)


@pytest.mark.slow
def test_a_site_that_dials_in_keeps_its_refusal_to_itself_and_a_dry_run_sends_nothing(cluster):  # noqa: F811
    marked().to_csv(cluster.root / f"{MARK}.csv", index=False)
    FILES["a misspelt label"][0].to_csv(cluster.root / "bad.csv", index=False)
    cluster.invite("a")
    assert cluster.connect("a", f"data.path={MARK}.csv --dry-run").wait(60) == 0
    said = cluster.said("a")
    assert "The column 'ward' holds categories" in said and "'yes' in" in said and MARK not in said
    serve = cluster.serve("demo data.name=table stop.batches=40")
    assert cluster.connect("a", f"data.path={MARK}.csv privacy.epsilon=2 --dry-run").wait(60) == 0
    assert "Nothing about the data" in cluster.said("a") and not (cluster.root / "a").exists()
    assert cluster.connect("a", "data.path=bad.csv").wait(60) == 2 and MARK in cluster.said("a")
    cluster.finish(serve, cluster.connect("a", f"data.path={MARK}.csv"))
    assert MARK.encode() not in at_the_coordinator(cluster.out) + cluster.said().encode()


def private(tmp_path, sites=2):
    patients(100, 9).to_csv(tmp_path / "public.csv", index=False)
    words = tables(tmp_path, *(patients(600, site) for site in range(sites)))
    return f"{words} data.public_path={tmp_path}/public.csv privacy.epsilon=4 data.batch_size=64"


def test_under_privacy_the_model_learns_and_nothing_else_leaves(tmp_path, out, frames):
    assert Churn(out, private(tmp_path), 2).run() == 0
    summary, own = mpifgm.Run(out).summary(), mpifgm.Run(out / "site-1").summary()["by_site"][0]
    assert summary["accuracy"] is None and summary["prequential_accuracy"] is None and own["accuracy"] > 0.8
    assert 3.9 < own["epsilon"] < 4  # The exact figure would give the number of rows away.
    assert all(site["epsilon"] == 4 and site["loss"] is site["examples"] is None for site in summary["by_site"])
    assert not any(b"ward" in frame for frame in frames)
    assert json.loads((out / "site-1/disclosed.json").read_text())["data"] == {}
    assert {fields[3] for fields in map(serial.loads, frames) if fields[0] == Progress.code} == {None}


def test_the_noise_does_not_come_from_the_seed(tmp_path):
    for name in "ab":
        simulate(tmp_path / name, f"{private(tmp_path, 1)} timing=lockstep stop.batches=10", 1)
    assert not same_model(tmp_path / "a", tmp_path / "b")


def test_epsilon_after_two_kills_is_opacuss_own_and_the_site_stops_at_its_limit(tmp_path, out, monkeypatch, capsys):
    trained, train = [], PrivateTraining.train

    def counted(training, number, span, seed):
        if seed[1] == 1:
            trained.append((training._optimizer.noise_multiplier, training.sample_rate))
        return train(training, number, span, seed)

    monkeypatch.setattr(PrivateTraining, "train", counted)
    events = [(30, "kill", 1), (31, "start", 1), (60, "kill", 1), (61, "start", 1)]
    assert Churn(out, f"{private(tmp_path)} stop.batches=150", 2, events).run() == 0
    accountant = PRVAccountant()
    for noise, rate in trained:
        accountant.step(noise_multiplier=noise, sample_rate=rate)
    site = mpifgm.Run(out / "site-1").summary()["by_site"][0]
    assert site["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5)) and site["epsilon"] <= 4
    assert "has spent its privacy budget" in capsys.readouterr().err and (out / "site-1/model.safetensors").exists()


@pytest.mark.parametrize(("asked", "own", "kept"), [(8, 2, 2), (1, 2, 1), (None, 2, 2), (3, None, 3)])
def test_the_coordinator_can_only_tighten(asked, own, kept):
    served = 'model.name = "mlp"\nstop.batches = 9\ndata.common = 1\n' + (f"privacy.epsilon = {asked}" if asked else "")
    config = consent.for_a_worker(served, {"privacy.epsilon": own} if own else {}, 1, 2)
    assert (config.privacy.epsilon, config.data.common) == (kept, 5)


def test_text_trains_privately(tmp_path, out):
    (tmp_path / "1.txt").write_text("the café opens at noon\n" * 300)
    words = (
        f"data.name=text data.path={tmp_path}/{{site}}.txt data.context=8 model.name=gpt model.heads=2 model.depth=1"
    )
    assert simulate(out, f"{words} privacy.epsilon=8 stop.batches=10", 1).summary()["by_site"][0]["epsilon"] > 7.8


def test_batchnorm_and_a_missing_public_sample_are_refused(tmp_path, capsys):
    words = f"{private(tmp_path, 1)} model.name={TOYS}:of_kind model.args.kind=batchnorm"
    assert simulator(tmp_path / "a", words, 1).run() == 2 and "GroupNorm" in capsys.readouterr().err
    words = f"{tables(tmp_path, patients(100, 1))} privacy.epsilon=1"
    assert simulator(tmp_path / "b", words, 1).run() == 2 and "data.public_path" in capsys.readouterr().err


@pytest.mark.slow
def test_a_script_that_uses_opacus_works_unchanged(tmp_path):
    done = mpirun(3, sys.executable, ROOT / "examples/private_loop.py", cwd=tmp_path)
    assert done.returncode == 0 and "warning:" not in done.stderr, done.stderr
    assert mpifgm.Run(tmp_path / "runs/private").summary()["batches"] > 100
    assert all(float(line.split("accuracy ")[1]) > 0.75 for line in done.stdout.splitlines())


def test_a_site_that_dials_in_guards_its_labels_even_in_a_file_that_is_split(tmp_path, out, frames):
    FILES["free text last"][0].to_csv(tmp_path / "all.csv", index=False)
    assert Churn(out, f"data.name=table data.path={tmp_path}/all.csv", 1).run() == 2
    assert MARK.encode() not in b"".join(frames)


def test_a_row_is_not_sent_as_a_header_on_the_coordinators_word(tmp_path):
    patients(50, 1).to_csv(tmp_path / "own.csv", index=False, header=False)
    served = 'model.name = "mlp"\ndata = {name = "table", path = "{site}", header = true}'
    with pytest.raises(mpifgm.Refusal, match="looks like data"):
        consent.for_a_worker(served, {"data.path": str(tmp_path / "own.csv")}, 1, 2)


def test_privacy_cannot_be_turned_on_half_way(tmp_path, out, capsys):
    words = private(tmp_path, 1)
    assert Churn(out, words.replace("privacy.epsilon=4", ""), 1).run() == 0
    sim = Churn(out, f"{words.replace('privacy.epsilon=4', '')} stop.batches=200", 1)
    sim.config = sim.config.with_keys({"privacy.epsilon": 4})
    sim.start(1)
    assert sim.run() == 2 and "no epsilon would be true" in capsys.readouterr().err


@pytest.mark.slow
def test_one_file_is_no_public_sample(tmp_path, out, capsys):
    marked().to_csv(tmp_path / "all.csv", index=False)
    marked(100)[5:].replace(MARK, "public", regex=True).to_csv(tmp_path / "public.csv", index=False)
    words = f"data.name=table data.path={tmp_path}/all.csv privacy.epsilon=2 stop.batches=6"
    assert simulator(out, words).run() == 2 and "data.public_path" in capsys.readouterr().err
    simulate(out, f"{words} data.public_path={tmp_path}/public.csv")
    assert MARK.encode() not in (out / "model.safetensors").read_bytes()


def test_a_site_that_returns_without_its_ledger_is_refused(tmp_path, out, capsys):
    sim = Churn(out, private(tmp_path), 2, [(30, "kill", 1), (31, "move", 1), (31, "start", 1)])
    sim.move = lambda site: (out / "site-1").rename(tmp_path / "elsewhere")
    assert sim.run() == 2 and "privacy budget would be spent twice" in capsys.readouterr().err


def test_a_ledger_that_was_left_behind_is_missed_whatever_the_coordinator_says(tmp_path):
    limits, marker = PrivacyConfig(epsilon=4.0), tmp_path / "state/marker"
    ledger = Ledger(tmp_path / "first.json", limits, marker)
    ledger.plan(0.1, 10)
    assert ledger.spend() and Ledger((tmp_path / "first.json").rename(tmp_path / "moved.json"), limits, marker)
    with pytest.raises(mpifgm.Refusal, match="spent twice"):
        Ledger(tmp_path / "second.json", limits, marker)


@pytest.mark.parametrize(("cell", "key"), [("25/12/2024", "data.day_first"), ("0,25", "data.decimal")])
def test_one_private_row_does_not_decide_how_the_others_are_read(tmp_path, out, capsys, cell, key):
    words, (usual, public) = private(tmp_path, 1), ("01/02/2024", "12/25/2024") if "/" in cell else ("1", "0.25")
    rows = pd.DataFrame({"column": [cell, *[usual] * 99], "ill": ["yes", "no"] * 50})
    rows.to_csv(tmp_path / "1.csv", index=False)
    rows.replace(cell, public).to_csv(tmp_path / "public.csv", index=False)
    assert simulator(out, words, 1).run() == 2 and key in capsys.readouterr().err


def test_scores_by_class_do_not_show_a_class_that_is_rare_at_the_site(tmp_path, out):
    common, rare = patients(400, 1), patients(400, 2)
    common.loc[:149, "ill"], rare.loc[:11, "ill"] = ["p", "q", "r"] * 50, ["p", "q", "r"] * 4
    first, second = simulate(out, tables(tmp_path, common, rare), 2).summary()["by_site"]
    assert len(first["metrics"]["recall"]) == 5
    assert set(second["metrics"]["recall"]) == set(second["alone"]["metrics"]["recall"]) == {"yes", "no"}


def test_a_column_that_the_site_ignores_is_not_read_on_the_coordinators_word(tmp_path):
    patients(50, 1).to_csv(path := tmp_path / "own.csv", index=False)
    whole, own = (Table(path, DataConfig(name="table", path=str(path), ignore=names)) for names in ([], ["u"]))
    with pytest.raises(mpifgm.Refusal, match="would use the column 'u'"):
        own.load(np.arange(50), Table.agree({1: whole.summarize(np.arange(50))}, whole.config))


@pytest.mark.parametrize("label", [None, "ill"])
def test_nor_is_it_read_as_the_label(tmp_path, label):
    patients(50, 1).to_csv(path := tmp_path / "own.csv", index=False)
    with pytest.raises(mpifgm.Refusal, match="label would be the column 'ill'"):
        Table(path, DataConfig(name="table", path=str(path), label=label, ignore=["ill"]))


@pytest.mark.parametrize("own", [{"data.path": "a.CSV.gz"}, {"data.path": "a.txt", "data.ignore": ["name"]}])
def test_a_table_is_read_as_text_only_on_the_sites_own_word(own):
    served = 'model.name = "gpt"\nstop.batches = 9\ndata = {name = "text", path = "{site}"}'
    with pytest.raises(mpifgm.Refusal, match="add data.name=text"):
        consent.for_a_worker(served, own, 1, 2)
    for allowed in (own | {"data.name": "text"}, {"data.path": "a.txt"}):
        assert consent.for_a_worker(served, allowed, 1, 2).data.name == "text"


def test_a_private_site_keeps_the_time_of_its_batches():
    gate, progress = Gate(1, False), Progress(1, 0, None, None, 0, 0, {}, 0.25)
    assert gate(progress).batch_seconds == 0.25
    gate.epsilon = 1
    assert not gate(progress).batch_seconds


def test_a_site_on_one_host_listens_to_no_other():
    store, host, port = open_store(RankInfo(1, 1, 0, 2, 0, 2, 1, 0, 2, 0, 1))
    torch.distributed.TCPStore(host, port, 2).set("from", "a member")
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [ip for ip, own in listening if own == port] == ["127.0.0.1"] and store.get("from") == b"a member"


def test_every_config_key_has_been_thought_about_and_any_other_is_refused():
    for name in set(PROTOCOLS) - {"consensus"}:
        config = configs.validate({"protocol": {"name": name}})
        assert all(consent.is_listed(key) for key, _ in flatten(config.model_dump()))
    for key in ("data.literal = true", "protocol.graph = '/etc/passwd'", "sync.tomorrows_key = 1"):
        with pytest.raises(mpifgm.Refusal, match="which a site does not take"):
            consent.for_a_worker(f'model.name = "mlp"\n{key}', {}, 1, 2)


def test_the_coordinator_names_no_file_and_uncovers_no_local_tensor():
    served = 'model = {name = "mlp", init = "/x", args = {width = 3}}\ndata = {public_path = "/x", common = 1.0}'
    config = consent.for_a_worker(served, {}, 1, 2)
    assert (config.model.init, config.data.public_path, config.data.common) == (None, None, 5)
    with pytest.raises(mpifgm.Refusal, match="model.args.weights"):
        consent.for_a_worker(served.replace("width = 3", 'weights = "/x"'), {}, 1, 2)
    assert consent.for_a_script('local = []\nmodel.init = "/x"', {"local": ["head"]}) == {"local": ["head"]}


def test_a_local_tensor_is_not_sent_when_it_is_asked_for(tmp_path, out, capsys, monkeypatch):
    begin = SiteRunner.begin
    monkeypatch.setattr(
        SiteRunner, "begin", lambda runner, **how: (begin(runner, **how), runner.node.orders.append(Fetch((3,))))
    )
    assert simulator(out, f'{tables(tmp_path, patients(100, 1))} local=["fc2"]', 1).run() == 1
    assert "is to stay at the site" in capsys.readouterr().err


def test_a_dry_run_shows_all_that_is_told_and_an_unlisted_message_cannot_leave(tmp_path, out):
    assert Churn(out, f"{tables(tmp_path, patients(300, 1), patients(300, 2))} model.hidden=512", 2).run() == 0
    told = json.loads((out / "site-1/disclosed.json").read_text())
    shown = "\n".join(in_words(told["data"], None))
    assert "optimiser_moments" in told and all(CATEGORIES[name].words in shown for name in told)
    with pytest.raises(ProtocolError, match="no dry run would have shown"):
        Gate(1, hides_paths=True)(Fetch((0,)))
