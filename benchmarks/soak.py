"""Many short launches of a script under mpirun, two at a time, on the default timing. The folders of failures are kept.

python soak.py --launches 300
"""

import argparse
import collections
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import HERE, Ledger, Result

sys.path.insert(0, str(HERE.parent / "tests"))
from support import mpirun  # noqa: E402  It starts Python without the time that its imports take.

SCRIPT = """
import sys, torch, mpifgm
me = mpifgm.init(device="cpu")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(me.index)
with mpifgm.join(model, optimizer, out=sys.argv[1], site_timeout=30) as site:
    for step in range(40 + 3 * me.index):
        optimizer.zero_grad()
        (model(x := torch.randn(16, 32)) - x[:, :1]).square().mean().backward()
        optimizer.step()
        if step == 20:
            site.mean(step)
"""


def launch(number: int) -> tuple[int, float]:
    folder, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    done = mpirun(5, sys.executable, "-c", SCRIPT, folder / "run")
    if done.returncode:
        (folder / "stderr").write_text(done.stderr)
        print(f"launch {number} ended with status {done.returncode}; see {folder}", flush=True)
    else:
        shutil.rmtree(folder)
    return done.returncode, time.monotonic() - began


def soak(launches: int) -> Result:
    launch(0)  # This one loads the libraries.
    with ThreadPoolExecutor(2) as pool:
        statuses, seconds = zip(*pool.map(launch, range(1, launches + 1)), strict=True)
    return {"statuses": collections.Counter(statuses), "longest_seconds": round(max(seconds), 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--launches", type=int, default=300)
    count = parser.parse_args().launches
    Ledger("soak").measure(f"soak of {count} launches", lambda: soak(count))
