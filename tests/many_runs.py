"""Under mpirun: makes each run listed in a JSON file, so that they share the cost of starting torch."""

import json
import sys
from pathlib import Path

from mpi4py import MPI
from support import configure

from mpifgm.config import load
from mpifgm.runtime.drivers.rank import run_rank

for job in json.loads(Path(sys.argv[1]).read_text()):
    out = Path(job["out"].format(rank=MPI.COMM_WORLD.Get_rank()))
    config = load(job["preset"], ["threads=1"]) if "preset" in job else configure(job["words"])
    assert run_rank(lambda config=config: config, out, synchronous=job.get("synchronous", False)) == 0, job
