"""Sweeps, summaries, reports and the analysis scripts."""

import csv
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SMALL, python, simulate

import mpifgm
from mpifgm import cli
from mpifgm.cli.run import plan, split_values

HOSTILE = "=<script>$x^{$"


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    root = tmp_path_factory.mktemp("grid")
    for number, (words, sites) in enumerate(
        [("", 2), ("seed=1", 2), ("protocol.threshold=0.1", 3), ("protocol.name=dms protocol.threshold=1", 4)]
    ):
        simulate(root / f"{HOSTILE}{number}", f"{words} data.args.note={HOSTILE}{number // 2}", sites)
    return root


def test_a_key_applies_to_the_protocols_that_have_it_and_equal_cells_merge():
    words = [
        "protocol.name=fgm,periodic",
        "protocol.threshold=1,1.0,2",
        "protocol.period=3",
        "data.rates=[1,2],uniform",
    ]
    cells = plan("demo", words, [2])
    assert [cell.config.protocol.name for cell in cells] == ["fgm"] * 4 + ["periodic"] * 2
    assert len({cell.name for cell in cells}) == 6 and split_values('"a,b", c') == ['"a,b"', "c"]
    assert len(plan("demo", ["protocol.name=fgm,dms", "sync.bits=4,8", "sync.budget=1MB"], [2])) == 3
    with pytest.raises(mpifgm.Refusal, match="belongs to periodic"):
        plan("demo", ["protocol.name=fgm,dms", "protocol.period=3"], [2])


def test_a_sweep_outlives_a_failed_cell_and_resumes(out, capsys, monkeypatch):
    monkeypatch.setattr(sys, "executable", f"{python()[-1]}.sh")
    command = [
        "sweep",
        "demo",
        *SMALL.split(),
        "optimizer.name=nonesuch,sgd",
        "--simulate",
        "--out",
        str(out),
        "--jobs",
        "2",
    ]
    assert cli.main(command) == 1 and "failed, see" in capsys.readouterr().err
    (run,) = mpifgm.read_runs([out])
    log = run.path.with_name(f"{run.path.name}.log").read_text()
    assert cli.main([*command, "--index", "1"]) == 0 and run.path.with_name(f"{run.path.name}.log").read_text() == log


def test_summaries(grid, capsys, monkeypatch):
    monkeypatch.chdir(grid)
    assert cli.main(["summary", f"{HOSTILE}0", "--csv"]) == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert row["path"] == row["config.data.args.note"] == f"'{HOSTILE}0"
    assert cli.main(["summary", ".", "--json"]) == 0
    assert [summary["sites"] for summary in json.loads(capsys.readouterr().out)] == [2, 2, 3, 4]
    assert cli.main(["summary", "."]) == 0 and capsys.readouterr().out.count("finished") == 4
    assert cli.main(["summary", "nowhere"]) == 2


@pytest.mark.parametrize(("folder", "figures"), [(f"{HOSTILE}2", 6), ("", 8)])
def test_a_page_is_self_contained_and_keeps_text_as_text(grid, tmp_path, folder, figures):
    assert cli.main(["report", str(grid / folder), "--out", str(tmp_path / "a.html")]) == 0
    page = (tmp_path / "a.html").read_text()
    assert page.count("data:image/png") == figures and "&lt;script&gt;" in page
    assert "<script" not in page and "http:" not in page


def test_figures_as_files(grid, tmp_path):
    for name in ("a.pdf", "a.png"):
        assert cli.main(["report", str(grid / f"{HOSTILE}3"), "--out", str(tmp_path / name)]) == 0
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF") and (tmp_path / "a-bytes-by-kind.png").exists()


def test_the_analysis_scripts(grid, tmp_path, monkeypatch, capsys):
    for script, *more in (["summarize.py"], ["plot.py", "--out", str(tmp_path / "a.png")]):
        monkeypatch.setattr(sys, "argv", [script, str(grid), *more])
        runpy.run_path(str(ROOT / "analysis" / script))
    assert "Increment" in capsys.readouterr().out and (tmp_path / "a.png").exists()


def test_the_comparison_counts_a_network_as_the_thesis_does(tmp_path, monkeypatch, capsys):
    words = "protocol.threshold=0.05 sync.bits=32"
    fgm, dms = (simulate(tmp_path / name, f"{words} protocol.name={name}").summary() for name in ("fgm", "dms"))
    monkeypatch.setattr(sys, "argv", ["compare.py", str(tmp_path), "--csv"])
    runpy.run_path(str(ROOT / "analysis/compare.py"))
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert float(row["fgm_bytes"]) == fgm["bytes_up"]
    assert dms["bytes_up"] <= float(row["dms_bytes"]) < dms["bytes_up"] + dms["bytes_down"]
    assert float(row["saving_total"]) == pytest.approx(100 * (1 - fgm["bytes_total"] / dms["bytes_total"]), abs=0.01)


def test_the_thesis_script_submits_a_task_for_every_published_row(tmp_path):
    (sbatch := tmp_path / "sbatch").write_text('#!/bin/sh\ntest -f "$2" && echo "$1"')
    sbatch.chmod(0o755)
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    said = subprocess.check_output([ROOT / "slurm/thesis.sh", "runs"], cwd=tmp_path, env=os.environ | {"PATH": path})
    tasks = sum(int(line.removeprefix(b"--array=0-")) + 1 for line in said.split())
    assert tasks == len((ROOT / "analysis/published.csv").read_text().splitlines()) - 1
