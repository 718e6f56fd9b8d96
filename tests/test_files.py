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
import sklearn.metrics
import torch
from PIL import Image
from support import ROOT, simulate, simulator

import mpifgm
from mpifgm import cli
from mpifgm.data.config import DataConfig
from mpifgm.data.images import ImageFolder
from mpifgm.data.source import Source, hold_out
from mpifgm.data.table.reader import Table
from mpifgm.runtime import signals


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
    "spaces before quotes": frame().to_csv(index=False, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "some trailing delimiters": "\n".join(line + "," * (number % 3 == 1) for number, line in enumerate(LINES)),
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
    "line 9, column 'size': '1e200' is beyond": "\n".join([*LINES[:8], "1e200,red,2,Big", *LINES[8:]]),
    "line 9: a quotation mark opens": "\n".join([*LINES[:8], '1.5,"red,2,Big', *LINES[8:]]),
    "line 4, column 'd': '2024-02-31' is not a date": "d,y\n2024-01-30,0\n2024-01-31,1\n2024-02-31,0\n",
    "has no rows": "\n\n",
    "a header but no rows": LINES[0],
    "only columns that identify": "id,y\n" + "".join(f"row{n},{n % 2}\n" for n in range(1200)),
    "the limit is 10,000": ",".join(["1"] * 10_001),
    "Set data.task": "x,y\n" + "".join(f"1,{n}\n" for n in range(200)),
}


def tensors(path, **keys):
    config = DataConfig(name="table", path=str(path), batch_size=1000, split_by="position", **keys)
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
    # A column is standardised over the whole file, so the training rows alone are a little off centre.
    column = frame()[schema.columns[1].name].to_numpy()
    offset = (column[hold_out(len(column), 0.2)[0]].mean() - column.mean()) / column.std()
    assert x.shape == (96, 5) and abs(x[:, 3].mean() - offset) < 1e-6 and (x[:, :3].sum(1) == 1).all()


def test_a_bar_in_every_row_is_not_the_delimiter(tmp_path):
    (tmp_path / "a.csv").write_text("x,tags,label\n" + "0.1,a|c,yes\n0.2,b|d,no\n" * 20)
    assert tensors(tmp_path / "a.csv")[2].classes == ["no", "yes"]


def test_a_resume_keeps_the_scaling_and_refuses_new_classes(tmp_path, out, capsys):
    for site, shift in ((1, 0), (2, 0), (3, 100)):
        frame(seed=site).assign(legs=lambda table, shift=shift: table["legs"] + shift).to_csv(tmp_path / f"{site}.csv")
    words = f"data.name=table data.path={tmp_path}/{{site}}.csv"
    before = mpifgm.load(simulate(out, words, 2).path)._schema
    assert mpifgm.load(simulate(out, f"{words} stop.batches=150", 3).path)._schema == before
    frame().assign(kind="new").to_csv(tmp_path / "4.csv")
    assert simulator(out, f"{words} stop.batches=180", 4).run() == 2 and "(new)" in capsys.readouterr().err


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
    config = DataConfig(name="table", path=str(tmp_path / "a.csv"), split_by="position")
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


def fitted(tmp_path, out, table, words="", sites=2, name="a.csv"):
    table.to_csv(tmp_path / name, index=False)
    return simulate(out, f"data.name=table data.path={tmp_path}/{name} model.hidden=32 stop.batches=300 {words}", sites)


DAYS = pd.date_range("2023-01-01 08:30", periods=400, freq="25h")


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%d.%m.%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d/%m/%Y %H:%M:%S",
        "%d %b %Y %H:%M",
        "parquet",
    ],
)
def test_dates_and_times_become_the_same_features_however_they_are_written(tmp_path, form):
    table = pd.DataFrame({"when": DAYS, "y": np.arange(400) % 2})
    table.loc[5, "when"] = pd.NaT
    table.to_csv(tmp_path / "clean.csv", index=False)
    path = tmp_path / ("a.parquet" if form == "parquet" else "a.csv")
    table.to_parquet(path) if form == "parquet" else table.to_csv(path, index=False, date_format=form)
    (x, _, schema), clean = tensors(path), tensors(tmp_path / "clean.csv")[0]
    assert schema.shape == [1 + 4 + 7] and torch.allclose(x, clean, atol=1e-5) and 0.9 < x[:, 0].std() < 1.1


def test_a_date_that_could_be_in_two_months_is_refused_until_the_config_says(tmp_path):
    (tmp_path / "a.csv").write_text("d,y\n" + "".join(f"0{n}/01/2024,{n % 2}\n" for n in range(1, 9)))
    with pytest.raises(mpifgm.Refusal, match="data.day_first"):
        tensors(tmp_path / "a.csv")
    assert tensors(tmp_path / "a.csv", day_first=True)[2].columns[0].scale < 3 * 86_400


def test_dates_do_not_hide_the_decimal_comma_which_is_kept_for_predicting(tmp_path, out):
    rows = [f"{day:%d.%m.%Y};{n % 9},5;{int(n % 9 > 3)}" for n, day in enumerate(DAYS)]
    (tmp_path / "a.csv").write_text("d;x;y\n" + "\n".join(rows))
    simulate(out, f"data.name=table data.path={tmp_path}/a.csv stop.batches=400")
    (tmp_path / "new.csv").write_text("d;x\n01.02.2023;1,500\n01.02.2023;7,500\n")
    assert mpifgm.load(out).predict(tmp_path / "new.csv")["prediction"].tolist() == ["0", "1"]


def test_identifiers_are_left_out_rare_words_are_pooled_and_neither_leaves_its_site(tmp_path, out, capsys):
    for site in (1, 2):
        table = frame(200, site).assign(name=[f"person {site}-{n}" for n in range(200)], PassengerId=range(200))
        table.loc[:2, "colour"] = "mauve", "taupe", "taupe"
        table.to_csv(tmp_path / f"{site}.csv", index=False)
    keys = {"name": "table", "path": f"{tmp_path}/{{site}}.csv", "label": "kind"}
    sent = repr(Source(DataConfig(**keys), 0, 1, 2).summary())
    assert "red" in sent and not any(word in sent for word in ("person", "mauve", "taupe"))
    schema = mpifgm.load(simulate(out, " ".join(f"data.{k}={v}" for k, v in keys.items()), 2).path)._schema
    assert schema.dropped == ["name", "PassengerId"] and schema.shape == [6]
    assert "identify their rows: 'name', 'PassengerId'" in (said := capsys.readouterr().err) and "in: 'colour'" in said


def test_a_column_is_what_most_of_its_cells_are_and_not_its_first(tmp_path):
    codes = ["7"] * 300 + ["a", "b"] * 200
    pd.DataFrame({"code": codes, "late": [""] * 300 + ["1.5", "2"] * 200, "y": np.arange(700) % 2}).to_csv(
        tmp_path / "a.csv"
    )
    assert [column.categories for column in tensors(tmp_path / "a.csv")[2].columns] == [["7", "a", "b"], None]


@pytest.mark.parametrize("labels", [["01234", "1234"], ["1.1", "1.10"], ["9007199254740992", "9007199254740993"]])
def test_labels_stay_as_they_were_written(tmp_path, labels):
    (tmp_path / "a.csv").write_text("x,y\n" + "".join(f"{n},{labels[n % 2]}\n" for n in range(20)))
    assert tensors(tmp_path / "a.csv", task="classification" if "." in labels[0] else "auto")[2].classes == labels


def test_a_quoted_cell_of_several_lines_a_wide_table_and_another_encoding(tmp_path):
    (tmp_path / "a.csv").write_text("note,x,y\n" + '"one,\ntwo\nthree\nfour",1,a\nnone here,2,b\n' * 10)
    assert tensors(tmp_path / "a.csv")[0].shape == (16, 3)
    pd.DataFrame(np.random.default_rng(0).random((6, 8000))).assign(y=list("ababab")).to_csv(tmp_path / "a.csv")
    assert tensors(tmp_path / "a.csv")[0].shape == (5, 8000)
    for encoding in ("cp1252", "utf-16"):
        (tmp_path / "a.csv").write_text("Tiere\n\n" + CLEAN.replace("Big", "Groß"), encoding)
        with pytest.raises(mpifgm.Refusal, match="data.encoding"):
            tensors(tmp_path / "a.csv")
        assert tensors(tmp_path / "a.csv", encoding=encoding)[2].classes == ["=small", "Groß"]


def test_a_parquet_files_named_index_is_neither_label_nor_input(tmp_path):
    frame().set_axis(pd.Index([f"c{n}" for n in range(120)], name="customer")).to_parquet(tmp_path / "a.parquet")
    schema = tensors(tmp_path / "a.parquet")[2]
    assert (schema.label, len(schema.columns), schema.dropped) == ("kind", 3, [])


def test_predict_gives_one_row_for_each_row_with_its_id_and_refuses_what_it_cannot_take(tmp_path, out, capsys):
    table = pd.DataFrame({"shop": [101, 102] * 50, "x": np.arange(100) % 7, "y": ["a", "b"] * 50})
    fitted(tmp_path, out, table, 'data.categorical=["shop"]')
    (new := tmp_path / "new.csv").write_text("id,shop,x\n007,101.0,1\n,,\n\n009,102.0,2\n")
    capsys.readouterr()
    assert cli.main(["predict", str(out), str(new), "--id", "ID"]) == 0
    printed = capsys.readouterr()
    rows = [line.split(",")[:2] for line in printed.out.splitlines()]
    assert len(rows) == 4 and (rows[1], rows[2][0], rows[3]) == (["007", "a"], "", ["009", "b"]) and not printed.err
    new.write_text("shop,x\nS101,1\nS102,1\n")
    assert (
        cli.main(["predict", str(out), str(new)]) == 0
        and "2 of the 2 values in column 'shop'" in capsys.readouterr().err
    )
    new.write_text("shop,x\n101,1\n101,1e39\n")
    assert cli.main(["predict", str(out), str(new)]) == 2 and "line 3, column 'x'" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["a.csv", "{site}.csv"])
def test_metrics_are_scikit_learns_whoever_scores(tmp_path, out, path):
    random = np.random.default_rng(0)
    y = random.choice(["a", "b", "c"], 900, p=[0.6, 0.3, 0.1])
    table = pd.DataFrame(
        {"x": random.normal(size=900) + (y == "a"), "z": random.normal(size=900) + 2 * (y == "c"), "y": y}
    )
    for site, part in enumerate((table[:400], table[400:]), 1):
        part.to_csv(tmp_path / f"{site}.csv", index=False)
    metrics = fitted(tmp_path, out, table, f"data.test_path={tmp_path}/{path}").summary()["metrics"]
    trained = mpifgm.load(out)
    guesses, x = trained.predict(tmp_path / "a.csv")["prediction"], trained._schema.columns
    inputs = torch.tensor(np.stack([(table[c.name] - c.mean) / c.scale for c in x], 1), dtype=torch.float32)
    auc = sklearn.metrics.roc_auc_score(y, trained.model(inputs).detach().double().softmax(1), multi_class="ovr")
    assert metrics["auc"] == pytest.approx(auc, abs=1e-3) and metrics["baseline"] == (y == "a").mean()
    assert metrics["balanced_accuracy"] == pytest.approx(sklearn.metrics.balanced_accuracy_score(y, guesses))
    assert list(metrics["recall"].values()) == pytest.approx(sklearn.metrics.recall_score(y, guesses, average=None))


def test_regression_metrics_are_in_the_labels_units(tmp_path, out):
    table = frame(300).dropna().assign(price=lambda table: 1000.5 + 50 * table["size"] ** 2)
    metrics = fitted(tmp_path, out, table, f"data.test_path={tmp_path}/a.csv").summary()["metrics"]
    pair = table["price"], mpifgm.load(out).predict(tmp_path / "a.csv")["prediction"]
    expected = [
        getattr(sklearn.metrics, name)(*pair) for name in ("root_mean_squared_error", "mean_absolute_error", "r2_score")
    ]
    assert [metrics[name] for name in ("rmse", "mae", "r2")] == pytest.approx(expected, rel=1e-4)


def test_a_model_that_never_finds_the_rare_class_is_warned_of_and_class_weights_find_it(tmp_path, capsys):
    y = np.arange(3000) % 33 == 0
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=3000) + y, "fraud": y})
    assert fitted(tmp_path, tmp_path / "plain", table).summary()["metrics"]["recall"]["True"] == 0
    assert "does not beat the baseline" in capsys.readouterr().err
    assert (
        fitted(tmp_path, tmp_path / "weighed", table, "data.class_weights=balanced").summary()["metrics"]["recall"][
            "True"
        ]
        > 0.5
    )


@pytest.mark.parametrize("split", ["true", "false"])
def test_the_best_model_is_kept_where_the_last_has_overfitted(tmp_path, capsys, split):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(300, 20))).assign(y=lambda t: t[0] + random.normal(size=300) > 0)
    words = f"data.split={split} stop.batches=800"
    kept, last = (
        fitted(tmp_path, tmp_path / v, table, f"{words} {v}").summary() for v in ("seed=0", "data.validation=0")
    )
    assert kept["loss"] < 0.5 * last["loss"] and capsys.readouterr().err.count("keeping the model of batch") == 1


def test_a_signal_is_obeyed_while_a_table_is_read(tmp_path, out, capsys):
    signals.received = "SIGTERM"
    frame().to_csv(tmp_path / "a.csv")
    assert simulator(out, f"data.name=table data.path={tmp_path}/a.csv").run() == 75 and not out.exists()
    assert "stopped by SIGTERM while reading" in capsys.readouterr().err


@pytest.mark.parametrize(("white", "kind", "suffix"), [(4095, "u2", "png"), (1023, "u2", "tiff"), (1, "f4", "tiff")])
def test_images_of_more_than_8_bits_are_as_bright_as_those_of_8(tmp_path, white, kind, suffix):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    for name, pixels in (("a", ramp), ("b", ramp / 4)):
        (tmp_path / name).mkdir()
        Image.fromarray((pixels * white).astype(kind)).save(tmp_path / name / f"0.{suffix}")
    reader = ImageFolder(tmp_path, config := DataConfig(image_size=8))
    x = reader.load(np.arange(2), ImageFolder.agree({1: reader.summarize(np.arange(2))}, config)).x
    assert np.abs(x[:, 0] - 255 * np.stack([ramp, ramp / 4])).max() <= 1


def test_a_table_run_of_format_1_predicts_as_it_did(capsys):
    sample = ROOT / "tests/samples/predictions/format-1"
    assert cli.main(["predict", str(sample), str(sample / "new.csv")]) == 0
    printed, expected = pd.read_csv(io.StringIO(capsys.readouterr().out)), pd.read_csv(sample / "expected.csv")
    pd.testing.assert_frame_equal(printed, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        (",", ['"4,711.20"', '"1,234"', "12.5"]),
        (";", ["4.711,20", "1.234", "12,5"]),
        (";", ["4\u00a0711,20", "1\u202f234", "12,5"]),
        ("\t", ["4'711.20", "1 234", "12.5"]),
    ],
)
def test_thousands_that_can_mean_only_one_thing_are_read(tmp_path, delimiter, cells):
    rows = [f"{cell}{delimiter}{label}\n" for cell, label in zip(cells, "aba", strict=True)]
    (tmp_path / "a.csv").write_text(f"amount{delimiter}label\n" + "".join(rows * 20), "utf-8")
    assert tensors(tmp_path / "a.csv")[2].columns[0].mean == pytest.approx((4711.2 + 1234 + 12.5) / 3)
