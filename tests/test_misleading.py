"""A column or a row that could mislead the model does not."""

import contextlib

import numpy as np
import pandas as pd
import pytest
import torch
from support import TESTS, simulate, weights
from test_consortium import patients, tables
from test_files import fitted, tensors

import mpifgm
from mpifgm.data.base import Schema
from mpifgm.data.config import DataConfig
from mpifgm.data.source import Source
from mpifgm.data.table.reader import Table

RANDOM = np.random.default_rng(0)
COUNT = np.arange(1, 401)


def schema_of(tmp_path, frame, **keys):
    frame.to_csv(tmp_path / "a.csv", index=False)
    return tensors(tmp_path / "a.csv", **keys)[2]


@pytest.mark.parametrize(
    ("values", "is_dropped"),
    [
        (COUNT, True),
        (10_000 - 10 * COUNT, True),
        (RANDOM.permutation(COUNT), True),
        (np.sort(RANDOM.choice(2000, 400, replace=False)), True),
        (np.tile(COUNT[:200], 2), True),
        (np.sort(RANDOM.choice(10**6, 400, replace=False)), False),
        (COUNT % 24, False),
        (COUNT + 0.5, False),
    ],
)
def test_a_column_that_counts_rows_is_known_by_its_values(tmp_path, values, is_dropped):
    frame = patients(400, 1).assign(u=values)
    assert schema_of(tmp_path, frame).dropped == ["u"] * is_dropped
    assert not schema_of(tmp_path, frame, numeric=["u"]).dropped


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (np.nan, 50_000.0),
        (3.0, 50_000.0),
        (RANDOM.normal(size=600), 1e9),
        (pd.date_range("2024-01-01", periods=600, freq="h"), pd.date_range("2025-07-01", periods=600, freq="h")),
    ],
    ids=["empty", "constant", "other units", "dates"],
)
def test_a_value_far_beyond_training_does_not_swing_the_prediction(tmp_path, out, before, after):
    fitted(tmp_path, out, patients(600, 1).assign(w=before))
    (new := patients(600, 2).assign(w=after)).to_csv(tmp_path / "new.csv", index=False)
    with pytest.warns(match="column 'w'") if np.isscalar(after) else contextlib.nullcontext():
        assert (mpifgm.load(out).predict(tmp_path / "new.csv")["prediction"] == new["ill"]).mean() > 0.87


def test_neither_a_total_nor_one_extreme_cell_sets_a_scale(tmp_path, out, capsys):
    clean = pd.DataFrame(RANDOM.uniform(1, 9, (500, 2)), columns=["a", "b"]).assign(y=lambda rows: rows.sum(axis=1))
    dirty = pd.concat([clean, clean.sum().to_frame().T], ignore_index=True)
    dirty.loc[7, "a"] = 1e30
    ours, theirs = schema_of(tmp_path, dirty), schema_of(tmp_path, clean)
    assert [ours.target_scale, ours.columns[0].scale] == pytest.approx(
        [theirs.target_scale, theirs.columns[0].scale], 0.01
    )
    assert (
        fitted(tmp_path, out, dirty, "data.holdout=0 data.validation=0", 1).summary()["by_site"][0]["examples"] == 500
    )
    assert "line 502 is left out" in capsys.readouterr().err


def test_whole_numbers_that_could_be_a_quantity_are_asked_about(tmp_path):
    frame = patients(400, 1).assign(ill=COUNT % 20)
    with pytest.raises(mpifgm.Refusal, match="Set data.task"):
        schema_of(tmp_path, frame)
    assert len(schema_of(tmp_path, frame, task="classification").classes) == 20
    assert len(schema_of(tmp_path, frame.assign(ill=COUNT % 10)).classes) == 10


def held_out(tmp_path, frame, form="%Y-%m-%d", **keys):
    frame.to_csv(path := tmp_path / "a.csv", index=False, date_format=form)
    source = Source(config := DataConfig(name="table", path=str(path), **keys), 0, 1, 1)
    source.stream(Table.agree({1: source.summary()}, config))
    return set(frame.index[source._held_rows])


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y"])
def test_rows_that_differ_only_in_a_date_an_id_or_the_label_keep_their_sides(tmp_path, form):
    days, shops = np.repeat(pd.date_range("2024-01-01", periods=100), 8), np.tile([1, 1, 2, 2, 3, 3, 4, 4], 100)
    frame = pd.DataFrame({"day": days, "shop_id": shops, "sales": RANDOM.normal(size=800)})
    first = held_out(tmp_path, frame[:80][::-1], form, day_first=True)
    assert first and first == {row for row in held_out(tmp_path, frame[::-1]) if row < 80}


def test_a_model_of_format_3_still_holds_out_the_rows_that_it_did():
    folder = TESTS / "samples/keys"
    source = Source(DataConfig(name="table", path=str(folder / "rows.csv")), 0, 1, 1)
    source.stream(Schema.stored((folder / "format-3-schema.json").read_text()))
    assert source._held_rows.tolist() == np.loadtxt(folder / "format-3-held-out.txt", int).tolist()


@pytest.mark.parametrize(
    "form",
    ["%A, %B %d, %Y", "%a %d/%m/%Y", "%d-%b-%y", "%d.%m.%y", "%B %d %Y", "%a %b %d %H:%M:%S %Y", "%d%b%Y", "%Y/%m/%d"],
)
def test_dates_are_read_as_spreadsheets_write_them(tmp_path, form):
    days = pd.date_range("2024-01-01", periods=400)
    ours, plain = (schema_of(tmp_path, patients(400, 1).assign(u=days.strftime(each))) for each in (form, "%Y-%m-%d"))
    assert ours.columns[0].time and ours.columns[0].model_copy(update={"day_first": False}) == plain.columns[0]


@pytest.mark.parametrize("form", ["%y-%m-%d", "%d-%b", "%d janvier %Y %H:%M", "%Y年%m月%d日"])
def test_dates_that_are_ambiguous_or_unknown_are_refused_and_not_dropped(tmp_path, form):
    frame = patients(360, 1).assign(u=pd.date_range("2024-01-01", periods=360, freq="1441min").strftime(form))
    with pytest.raises(mpifgm.Refusal, match="column 'u'.* date"):
        schema_of(tmp_path, frame)


def test_each_site_is_given_probabilities_that_suit_its_own_base_rate(tmp_path, out):
    def rows(count, share):
        ill = RANDOM.random(count) < share
        return pd.DataFrame({"x": RANDOM.normal(ill * 1.0), "ill": np.where(ill, "yes", "no")})

    sites = simulate(out, f"{tables(tmp_path, rows(600, 0.1), rows(600, 0.9))} stop.batches=300", 2).summary()[
        "by_site"
    ]
    assert all(site["accuracy"] > 0.84 and site["loss"] < 1.05 * site["alone"]["loss"] for site in sites)
    shares = [
        (mpifgm.load(out, site).predict(tmp_path / "1.csv")["prediction"] == "yes").mean() for site in (1, None, 2)
    ]
    assert shares[0] < 0.1 < shares[1] < 0.6 and shares[2] > 0.9
    assert torch.equal(mpifgm.load(out, 1).model.fc2.bias, weights(out)["fc2.bias"])
