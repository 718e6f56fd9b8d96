"""The commands of the manual's walk-throughs, as they are written there."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from relay import free_port
from support import ROOT, python

import mpifgm
from mpifgm.runtime.drivers.launch import mpirun_command

pytestmark = pytest.mark.slow


def commands_of(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def environment_for(folder, base=os.environ):
    (programs := folder / ".programs").mkdir()
    for name, words in {"python": python(), "mpifgm": python("-m", "mpifgm")}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (programs / name).chmod(0o700)
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), base["PATH"]])
    return mpirun_command(1)[1] | {"PATH": path, "CLONE": str(ROOT)}


def follow(commands, folder, environment=None):
    script, environment = "\n".join(commands).replace("7700", str(free_port())), environment or environment_for(folder)
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    return done.stdout


def test_your_own_script(tmp_path):
    """test_slurm.py follows the steps that need a cluster."""
    printed = follow([block for block in commands_of("walkthrough-script.md") if "sbatch" not in block], tmp_path)
    assert "All is well" in printed and "times less than DDP" in printed
    assert min(map(float, re.findall(r"accuracy (0\.\d+)", printed))) > 0.93


def test_a_consortium(tmp_path):
    printed = follow(commands_of("walkthrough-consortium.md"), tmp_path)
    assert "AUC alone" in printed and "prediction,probability" in printed
    assert "west" in (tmp_path / "report.html").read_text()
    months = [mpifgm.Run(tmp_path / f"month-{month}/hub").summary() for month in (1, 2)]
    assert (
        months[1]["by_site"][0]["examples"] > months[0]["by_site"][0]["examples"] and months[1]["metrics"]["auc"] > 0.9
    )


def test_comparing_protocols(tmp_path):
    follow(commands_of("walkthrough-protocols.md"), tmp_path)
    runs = {(run.config["protocol"]["name"], run.sites): run.summary() for run in mpifgm.read_runs([tmp_path / "grid"])}
    assert runs["fgm", 8]["bytes_total"] < runs["dms", 8]["bytes_total"] and (tmp_path / "grid.html").exists()
