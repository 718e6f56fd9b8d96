"""Writes north.csv, south.csv and west.csv here: scikit-learn's breast-cancer table, dealt to three made-up hospitals.

python make_tables.py       the first month
python make_tables.py 2     the same files a month later, with more patients and a new scanner
"""

import sys

import numpy as np
from sklearn.datasets import load_breast_cancer

month = int(sys.argv[1]) if sys.argv[1:] else 1
data, random = load_breast_cancer(as_frame=True), np.random.default_rng(0)
patients = data.data[["mean texture", "mean smoothness", "mean compactness", "mean symmetry", "worst concavity"]].copy()
arrived = random.choice([1, 2], len(patients), p=[0.7, 0.3])
hospital = random.choice(["north", "south", "west"], len(patients), p=[0.55, 0.3, 0.15])
patients["scanner"] = np.where(arrived == 2, "new", random.choice(["old", "mobile"], len(patients)))
patients["diagnosis"] = data.target_names[data.target]
for name in ("north", "south", "west"):
    patients[(hospital == name) & (arrived <= month)].to_csv(f"{name}.csv", index=False)
