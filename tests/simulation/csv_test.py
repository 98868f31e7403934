"""CSV files as people save them."""

import re

import numpy as np
import pytest

import federated_opt as fo
from federated_opt.simulation.data.store import DataStore
from federated_opt.simulation.experiment import settings
from tests.helpers import ROOT, assert_close

CLEAN = """site,blood pressure,dose,colour,outcome
north,120.5,1200,red,sick
north,,900,blue,well
south,99.25,1500,,well
south,130,700,red,sick
north,101,1100,blue,well
south,140.75,2500,red,sick
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def load(text, codec="utf-8", **keys):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(codec))
        keys = {
            "source": "csv",
            "path": path,
            "label": "outcome",
            "client": "site",
            "test_fraction": 0,
            **keys,
        }
        return DataStore().split(settings.Data.parse(keys), 0)

    return load


def test_encoding_of_a_clean_file(load):
    data = load(CLEAN)
    pressure = np.array([120.5, 118.3, 99.25, 130, 101, 140.75])  # 118.3 is the others' mean.
    assert_close(data.encoded.x[:, 0], (pressure - pressure.mean()) / pressure.std())
    assert data.encoded.x[:, 1].tolist() == [0, 1, 0, 0, 0, 0]
    assert data.encoded.x[:3, 3:].tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert (data.classes, data.encoded.y.tolist()) == (["sick", "well"], [0, 1, 1, 0, 1, 0])
    assert (data.client_names, data.rows_of(1).tolist()) == (["north", "south"], [2, 3, 5])


VARIANTS = {
    "semicolons": SEMICOLONS,
    "grouped thousands": SEMICOLONS.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("well\n", "well\n\n,,,,\n  \n"),
    "title": "Trial outcome, by site\n\n" + CLEAN,
    "padded title": "outcome;;;;\n" + SEMICOLONS,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "header spelling": CLEAN.replace("site", " SITE ").replace("outcome", "Outcome "),
    "spaces": CLEAN.replace(",", " , "),
    "cell case": CLEAN.replace("south,130,700,red,sick", "South,130,700,RED,Sick"),
    "full stop and wide letters": CLEAN.replace("130,700,red,sick", "130,700,\uff52ed,sick."),
    "missing words": CLEAN.replace(",,900", ",?,900").replace(",,well", ",NA,well"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "footer": CLEAN + "\nSource: the clinic\n",
    "index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "two files joined": CLEAN.replace("south,130", CLEAN.splitlines()[0] + "\nsouth,130"),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_variant_gives_the_clean_result(load, text):
    clean, data = load(CLEAN), load(text)
    np.testing.assert_array_equal(data.encoded.x, clean.encoded.x)
    assert (data.encoded.y == clean.encoded.y).all() and (
        data.client_rows == clean.client_rows
    ).all()


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (CLEAN.replace("1500", "15OO"), {}, "Row 4, column 'dose': '15OO' is not a number"),
        (CLEAN.replace("120.5", '"120,5"'), {}, "Row 2, column 'blood pressure'"),
        (CLEAN.replace("1500", "inf"), {}, "Row 4, column 'dose' is infinite"),
        (CLEAN.replace("120.5", "120,5"), {}, "more cells than the header"),
        (CLEAN.replace("130", "1,3,0"), {}, "does not fit its 5 columns"),
        ("site;a;outcome\nn;1,200;0\ns;950;1\n", {}, "decimal mark or a thousands separator"),
        (CLEAN + "Total,591,7900,,6\n", {}, "row of totals"),
        (CLEAN.replace("dose", "colour"), {}, "two columns named 'colour'"),
        (CLEAN.replace("sick", "well"), {}, "only one class"),
        (CLEAN, {"label": "outcom"}, "Did you mean 'outcome'"),
        (CLEAN, {"label": None}, "Set `data.label`"),
        (CLEAN, {"drop": ["color"]}, "Did you mean 'colour'"),
        (CLEAN, {"task": "regression"}, "holds words"),
        (CLEAN, {"codec": "utf-16"}, "not UTF-8"),
        ("", {}, "is empty"),
        (CLEAN.splitlines()[0], {}, "no rows"),
    ],
)
def test_fault_is_named(load, text, keys, message):
    with pytest.raises(fo.InputError, match=message):
        load(text, **keys)


def test_options_settle_what_is_ambiguous(load):
    features = load("site;a;outcome\nn;1,200;0\ns;800;1\n", decimal=".").encoded.preprocessing[
        "features"
    ]
    assert features[0]["mean"] == 1000
    assert load(CLEAN.replace("1500", "lost"), missing=["LOST"]).encoded.x[2, 3] == 1
    assert load(CLEAN, categorical=["dose"], codec="utf-16", encoding="utf-16").encoded.x.shape == (
        6,
        11,
    )
    assert load(CLEAN, label="dose", threshold=1100).encoded.y.tolist() == [1, 0, 1, 0, 0, 1]


def test_spellings_of_negative_numbers(load):
    text = "site,a,outcome\ns,5-,0\ns,(5),1\ns,\u22125,0\ns,$ -5,1\n"
    assert load(text).encoded.preprocessing["features"] == [{"column": "a", "mean": -5, "scale": 1}]


def test_scaling_sees_training_rows_only(load):
    text = "site,a,outcome\n" + "".join(f"{i % 5},{i**3},{i}.5\n" for i in range(50))
    data = load(text, test_fraction=0.3, validation_fraction=0.2)
    for array in (data.encoded.x, data.encoded.y):
        assert_close([array[data.client_rows].mean(), array[data.client_rows].std()], [0, 1])
        assert abs(array.mean()) > 1e-3


def test_id_column_is_left_out_and_too_many_categories_are_refused(load, caplog):
    def table(distinct):
        return "site,a,code,outcome\n" + "".join(
            f"s,{i},id{i % distinct},{i % 2}\n" for i in range(5000)
        )

    assert load(table(5000)).encoded.x.shape == (5000, 1) and "look like IDs: code" in caplog.text
    with pytest.raises(fo.InputError, match="1,500 categories"):
        load(table(1500))


@pytest.mark.parametrize("name", ["heart_disease", "parkinsons"])
def test_example_beats_the_trivial_predictor(name):
    from federated_opt.simulation.experiment import experiment_file

    tables = experiment_file.load(ROOT / f"simulations/{name}.toml")
    data = DataStore().split(settings.Data.parse(tables["data"]), 0)
    train, test = data.encoded.y[data.client_rows], data.encoded.y[data.held_out["test"]]
    metrics = fo.simulation.run(tables).metrics
    if data.classes:
        assert metrics["test_accuracy"] > np.mean(test == np.bincount(train).argmax()) + 0.15
    else:
        assert (
            metrics["test_rmse"]
            < 0.97 * np.sqrt(np.mean((test - train.mean()) ** 2)) * data.encoded.target_scale
        )
