"""Writes site-1.csv to site-3.csv here: scikit-learn's wines, as three cellars that each lack one cultivar.

python make_tables.py
mpifgm run config.toml --sites 3 --out runs/wine
mpifgm predict runs/wine site-1.csv
"""

from sklearn.datasets import load_wine

wines = load_wine(as_frame=True).frame.rename(columns={"target": "cultivar"})
for site in range(3):
    own = wines[(wines["cultivar"] + 1 + wines.index % 2) % 3 == site]
    own.assign(cultivar=own["cultivar"].map(dict(enumerate("ABC")))).to_csv(f"site-{site + 1}.csv", index=False)
