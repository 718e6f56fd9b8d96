"""Tables, image folders and HDF5 files as people really save them, and predictions from them."""

import csv
import io
import runpy
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
import torch
from PIL import Image
from support import ROOT, simulate, simulator

import mpifgm
from mpifgm import cli
from mpifgm.data.config import DataConfig
from mpifgm.data.source import Source
from mpifgm.data.table.reader import Table


def frame(count=120, seed=0):
    random = np.random.default_rng(seed)
    size, colour = random.normal(5, 2, count).round(2), random.choice(["red", "dark blue", "a, b"], count)
    table = pd.DataFrame({"size": size, "colour": colour, "legs": random.integers(2, 9, count)})
    table.loc[3, "size"] = np.nan
    return table.assign(kind=np.where(size + 3 * (colour == "red") > 6, "Big", "=small"))


CLEAN = frame().to_csv(index=False)
LINES = CLEAN.splitlines()
SAME = {
    "semicolons": frame().to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": frame().to_csv(index=False, decimal=","),
    "tabs": frame().to_csv(index=False, sep="\t"),
    "quoted": frame().to_csv(index=False, quoting=csv.QUOTE_ALL),
    "index": frame().to_csv(),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + "\n,,,\n\n".join(LINES),
    "title": "Animals, 2024\n\n" + CLEAN,
    "padded title": "Animals,,,\n,,,\n" + CLEAN,
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "case and spaces": "\n".join(
        [" SIZE , Colour,legs ,Kind", *LINES[1:60], *(line.upper() + " " for line in LINES[60:])]
    ),
    "another order": frame()[["legs", "colour", "size", "kind"]].to_csv(index=False),
    "NA": frame().to_csv(index=False, na_rep="NA"),
}
REFUSED = {
    "line 9, column 'size': 'tall'": "\n".join([*LINES[:8], "tall,red,2,Big", *LINES[8:]]),
    "line 9, column 'legs': '12%'": "\n".join([*LINES[:8], "1.5,red,12%,Big", *LINES[8:]]),
    "line 9: 3 cells": "\n".join([*LINES[:8], "1.5,red,Big", *LINES[8:]]),
    "line 9, column 'kind': the label is empty": "\n".join([*LINES[:8], "1.5,red,2,", *LINES[8:]]),
    "line 2: '1,234' could be a decimal": "a;b\n1,234;x\n2,345;y\n",
    "2 columns named 'size'": CLEAN.replace("legs", "Size"),
    "column 4 has values but no name": CLEAN.replace("size,", "", 1),
    "line 3, column 'y': the label is empty": "x,y\n1,0\n2,NA\n3,1\n",
    "could be names or values": "2019,2020,kind\n" + "1,2,a\n3,4,b\n" * 20,
    "has no rows": "\n\n",
    "a header but no rows": LINES[0],
    "over 1,000 categories": "id,y\n" + "".join(f"row{n},{n % 2}\n" for n in range(1200)),
    "the limit is 10,000": ",".join(["1"] * 10_001),
    "Set data.task": "x,y\n" + "".join(f"1,{n}\n" for n in range(200)),
}


def tensors(path, **keys):
    config = DataConfig(name="table", path=str(path), batch_size=1000, **keys)
    source = Source(config, 0, 1, 1)
    schema = Table.agree({1: source.summary()}, config)
    return *source.stream(schema).batch(0), schema


@pytest.mark.parametrize("name", [*SAME, "parquet"])
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, name):
    (tmp_path / "clean.csv").write_text(CLEAN)
    path = tmp_path / ("a.parquet" if name == "parquet" else "a.csv")
    frame().to_parquet(path) if name == "parquet" else path.write_text(SAME[name], newline="")
    (x, y, schema), (clean_x, clean_y, _) = tensors(path), tensors(tmp_path / "clean.csv")
    assert torch.equal(x, clean_x) and torch.equal(y, clean_y) and schema.classes == ["=small", "Big"]
    assert x.shape == (96, 5) and x[:, 3].mean().abs() < 1e-6 and (x[:, :3].sum(1) == 1).all()


def test_a_bar_in_every_row_is_not_the_delimiter(tmp_path):
    (tmp_path / "a.csv").write_text("x,tags,label\n" + "0.1,a|c,yes\n0.2,b|d,no\n" * 20)
    assert tensors(tmp_path / "a.csv")[2].classes == ["no", "yes"]


def test_a_resume_keeps_the_scaling_and_refuses_new_classes(tmp_path, out, capsys):
    for site, shift in ((1, 0), (2, 0), (3, 100)):
        frame(seed=site).assign(legs=lambda table, shift=shift: table["legs"] + shift).to_csv(tmp_path / f"{site}.csv")
    words = f"data.name=table data.path={tmp_path}/{{site}}.csv"
    before = mpifgm.load(simulate(out, words, 2).path)._schema
    assert mpifgm.load(simulate(out, f"{words} stop.batches=150", 3).path)._schema == before
    frame().assign(kind="new").to_csv(tmp_path / "3.csv")
    assert simulator(out, f"{words} stop.batches=180", 3).run() == 2 and "(new)" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["digits", "breast-cancer"])
def test_predictions_take_an_embedded_data_sets_raw_values(out, name):
    raw = getattr(sklearn.datasets, f"load_{name.replace('-', '_')}")()
    trained = mpifgm.load(simulate(out, f"data.name={name} model.hidden=32").path)
    assert (trained.predict(raw.data)["prediction"] == raw.target_names[raw.target].astype(str)).mean() > 0.85


def test_a_table_without_a_header(tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(LINES[1:]))
    x, _, schema = tensors(tmp_path / "a.csv", label=2)
    assert len(x) == 96 and schema.classes == ["a, b", "dark blue", "red"]


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_is_named(tmp_path, message):
    (tmp_path / "a.csv").write_text(REFUSED[message])
    with pytest.raises(mpifgm.Refusal, match=message) as refusal:
        tensors(tmp_path / "a.csv")
    assert "a.csv" in str(refusal.value)


def test_a_site_keeps_only_its_shard(tmp_path):
    frame(1000).to_csv(tmp_path / "a.csv", index=False)
    config = DataConfig(name="table", path=str(tmp_path / "a.csv"))
    source = Source(config, 0, 3, 8)
    assert source.stream(Table.agree({3: source.summary()}, config)).concepts.source.values.shape == (100, 3)


def predicted(capsys, out, path):
    capsys.readouterr()
    assert cli.main(["predict", str(out), str(path)]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def test_a_table_at_each_site_with_other_orders_and_classes(tmp_path, out, capsys):
    frame(300, 1).query("kind == 'Big'").to_csv(tmp_path / "1.csv", index=False)
    frame(300, 2)[["kind", "legs", "size", "colour"]].to_csv(tmp_path / "2.csv", index=False, sep=";", decimal=",")
    words = f"data.name=table data.path={tmp_path}/{{site}}.csv stop.batches=400"
    assert simulator(out, words, 2).run() == 2 and "data.label" in capsys.readouterr().err
    assert simulate(out, f"{words} data.label=Kind", 2).summary()["accuracy"] > 0.9
    frame(50, 3).drop(columns="kind").to_csv(tmp_path / "new.csv", index=False)
    truth = frame(50, 3)["kind"]
    assert (mpifgm.load(out).predict(tmp_path / "new.csv")["prediction"] == truth).mean() > 0.85
    assert set(predicted(capsys, out, tmp_path / "new.csv")["prediction"]) == {"Big", "'=small"}


def test_regression_predicts_in_the_labels_units(tmp_path, out, capsys):
    table = frame(400).dropna().assign(price=lambda table: 1000.5 + 50 * table["size"])
    table.to_csv(tmp_path / "a.csv", index=False)
    words = f"data.name=table data.path={tmp_path}/a.csv data.test_path={tmp_path}/a.csv stop.batches=600"
    assert simulate(out, words).summary()["loss"] < 0.02
    assert np.abs(predicted(capsys, out, tmp_path / "a.csv")["prediction"] - table["price"].values).mean() < 10


def test_the_table_per_site_example(tmp_path, monkeypatch, out):
    shutil.copy(ROOT / "examples/table_per_site/config.toml", tmp_path)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/table_per_site/make_tables.py"))
    assert cli.main(["run", "config.toml", "--sites", "3", "--simulate", "--out", str(out)]) == 0
    assert mpifgm.Run(out).summary()["accuracy"] > 0.9


def test_an_image_folder_as_it_really_is(tmp_path, out, capsys):
    kinds = [("RGB", "JPG"), ("L", "png"), ("RGBA", "PNG"), ("P", "gif"), ("CMYK", "jpeg"), ("I;16", "tiff")]
    for name, level in (("dark", 40), ("Light", 200)):
        (folder := tmp_path / "images" / name).mkdir(parents=True)
        for number, (mode, suffix) in enumerate(kinds * 3):
            image = (
                Image.new(mode, (9 + number, 30), level << 8)
                if mode == "I;16"
                else Image.new("L", (9 + number, 30), level).convert(mode)
            )
            image.save(folder / f"{number}.{suffix}")
        for stray in ("Thumbs.db", "._0.JPG", "notes.txt"):
            (folder / stray).write_text("stray")
    words = (
        f"data.name=images data.path={tmp_path}/images data.image_size=8 model.name=lenet model.hidden=32 "
        "optimizer.lr=3e-3"
    )
    assert simulate(out, words, 2).summary()["accuracy"] == 1
    rows = predicted(capsys, out, tmp_path / "images/dark")
    assert rows["prediction"].tolist() == ["dark"] * 18 and rows["file"][0].endswith("0.JPG")
    (folder / "torn.jpg").write_bytes((folder / "0.JPG").read_bytes()[:200])
    assert simulator(tmp_path / "again", words, 2).run() == 2 and "torn.jpg" in capsys.readouterr().err


def test_hdf5(tmp_path, out, capsys):
    x = np.random.default_rng(0).normal(size=(300, 4))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["sign"] = x, np.where(x[:, 0] > 0, b"plus", b"minus")
    words = f"data.name=hdf5 data.path={tmp_path}/a.h5"
    assert simulator(out, words).run() == 2 and "no data set 'y'" in capsys.readouterr().err
    assert simulate(out, f"{words} data.label=sign").summary()["accuracy"] > 0.9
    assert ((predicted(capsys, out, tmp_path / "a.h5")["prediction"] == "plus") == (x[:, 0] > 0)).mean() > 0.9
