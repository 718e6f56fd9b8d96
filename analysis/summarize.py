"""What each run learnt, and where its bytes and time went. Copy it and change it.

python analysis/summarize.py runs/a runs/b
"""

import argparse
import sys

import pandas as pd

import mpifgm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs="+", help="of runs or sweeps")
try:
    runs = mpifgm.read_runs(parser.parse_args().folders)
except mpifgm.Refusal as refusal:
    sys.exit(str(refusal))

columns = ["path", "status", "protocol", "sites", "batches", "rounds", "bytes_total", "accuracy"]
print(pd.DataFrame([run.summary() for run in runs])[columns].to_string(index=False))
for run in runs:
    sent = run.table("messages").query("sent").groupby(["kind", "message"])[["count", "bytes"]].sum()
    times = run.table("batches", most=1).groupby("rank").last().filter(like="_seconds")
    print(f"\n{run.path}: messages sent\n{sent}\n\n{run.path}: time at each site\n{times.round(2)}")
