"""Data as it ships: a file for each client, packed or in other formats, and generated."""

import gzip
import json
import lzma
import zipfile
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import federated_opt as fo
from federated_opt.data.sources.store import DataStore
from federated_opt.data.tables import table_formats
from federated_opt.experiment import settings
from tests.helpers import assert_close, assert_identical

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "site": np.repeat(["north", "south"], 20),
        "dose": RNG.normal(size=40).round(3),
        "ward": RNG.choice(["1", "2", "B"], 40),
        "seen": pd.date_range("2020-01-10", periods=40, freq="31h"),
        "label": RNG.normal(size=40).round(2),
    }
)
TABLE.loc[:19, "ward"] = ["1", "2"] * 10
KEYS = {"categorical": ["ward"], "test_fraction": 0}


def split(**keys):
    return DataStore().split(settings.Data.parse(keys), 0)


def assert_is_the_table(data):
    expected = DataStore(TABLE).split(settings.Data(client="site", **KEYS), 0)
    assert_close([data.encoded.x, data.encoded.y], [expected.encoded.x, expected.encoded.y])
    assert (data.client_names, data.offsets.tolist()) == (["north", "south"], [0, 20, 40])


def as_excel(table, path):
    with pd.ExcelWriter(path) as writer:
        table.to_excel(writer, index=False, startrow=2)
        writer.sheets["Sheet1"]["A1"] = "Doses by site"


WRITERS = {
    "t.csv.gz": lambda table, path: table.to_csv(path, index=False),
    "t.zip": lambda table, path: table.to_csv(path, index=False),
    "t.tsv": lambda table, path: table.to_csv(path, sep="\t"),
    "t.csv": lambda table, path: table.to_csv(path, sep=";", decimal=",", index=False),
    "t.parquet": lambda table, path: table.to_parquet(path),
    "t.xlsx": as_excel,
}


@pytest.mark.parametrize("name", WRITERS)
def test_format(name, tmp_path):
    WRITERS[name](TABLE, tmp_path / name)
    assert_is_the_table(split(source="table", path=tmp_path / name, client="site", **KEYS))


@pytest.mark.parametrize("name", WRITERS)
def test_file_for_each_client_with_columns_in_any_order_and_spelling(name, tmp_path):
    north, south = (rows.drop(columns="site") for _, rows in TABLE.groupby("site"))
    north.to_csv(tmp_path / "north.csv", index=False)
    WRITERS[name](south.iloc[:, ::-1].rename(columns=str.upper), tmp_path / f"south{name[1:]}")
    (tmp_path / "README.txt").write_text("Two sites.")
    assert_is_the_table(split(source="csv", path=tmp_path, **KEYS))


def test_pattern_and_zip_of_clients(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for site, rows in TABLE.groupby("site"):
            (tmp_path / site).mkdir()
            rows.drop(columns="site").to_csv(tmp_path / site / "train.csv", index=False)
            archive.write(tmp_path / site / "train.csv", f"{site}/train.csv")
    for path in ("*/train.csv", "all.zip"):
        assert_is_the_table(split(source="csv", path=tmp_path / path, **KEYS))


@pytest.fixture
def sites(tmp_path):
    for name, values in {"north": [1, 2], "south": [3, 6], "test": [100, 200]}.items():
        (tmp_path / f"{name}.csv").write_text(f"a,label\n{values[0]},0\n{values[1]},1\n")
    return tmp_path


def test_test_file_is_no_client_and_no_part_of_the_scaling(sites, caplog):
    data = split(source="csv", path=sites, test_path=sites / "test.csv")
    assert data.client_names == ["north", "south"] and not caplog.text
    assert data.encoded.preprocessing["features"][0]["mean"] == 3
    assert (data.held_out["test"].tolist(), data.owners["test"].tolist()) == ([4, 5], [-1, -1])
    assert split(source="csv", path=sites).num_clients == 3 and "data.test_path" in caplog.text


def test_test_files_belong_to_the_clients_of_their_names(sites):
    (sites / "test.csv").rename(sites / "south_test.csv")
    data = split(source="csv", path=sites, test_path=sites / "*_test.csv")
    assert data.owners["test"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("west.csv", b"b,label\n1,0\n", "north.csv lacks columns that other files have: b"),
        ("west.csv", b"a,label\n1,0\n1O,1\n", r"Row 3 of .*west.csv, column 'a': '1O'"),
        ("west.csv", b"a,label\n1,0\n1,1,1\n", "west.csv: row 3 has more cells"),
        ("west.csv", b"\xd0\xcf\x11\xe0\xa1", "west.csv is an old Excel workbook"),
        ("west.csv", gzip.compress(b"%PDF-1.4"), "west.csv is a PDF"),
        ("west.csv.gz", gzip.compress(b"a,label\n1,0\n")[:-9], "damaged or cut short"),
        ("north.tsv", b"a\tlabel\n1\t0\n", "may hold the same rows"),
        ("west.parquet", b"PAR1\xff", "no whole Parquet file"),
        ("west.xlsx", b"PK\x03\x04\xff", "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_file_is_named(sites, name, content, message):
    (sites / name).write_bytes(content)
    with pytest.raises(fo.InputError, match=message):
        split(source="csv", path=sites)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.zip", "t.xlsx"])
def test_limit_holds_for_the_unpacked_size(name, tmp_path, monkeypatch):
    WRITERS[name](pd.concat([TABLE] * 20), tmp_path / name)
    monkeypatch.setattr(table_formats, "MAX_BYTES", (tmp_path / name).stat().st_size + 100)
    with pytest.raises(fo.InputError, match="over the limit"):
        split(source="table", path=tmp_path / name)


def test_workbook_with_several_sheets_asks_which(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as writer:
        TABLE[:5].to_excel(writer, sheet_name="Pilot", index=False)
        TABLE.to_excel(writer, sheet_name="Trial", index=False)
    with pytest.raises(fo.InputError, match=r"`data\.sheet` to one of: Pilot, Trial"):
        split(source="table", path=path)
    assert_is_the_table(split(source="table", path=path, sheet="trial", client="site", **KEYS))


def test_leaf(tmp_path):
    users = {"train/0": ["ann", "bo"], "train/1": ["cy"], "test/0": ["cy"]}
    for name, own in users.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        data = {user: {"x": ["To b", "o be"], "y": ["e", " "]} for user in own}
        (tmp_path / f"{name}.json").write_text(json.dumps({"users": own, "user_data": data}))
    data = split(source="leaf", path=tmp_path)
    assert (data.client_names, data.owners["test"].tolist()) == (["ann", "bo", "cy"], [2, 2])
    assert bytes(data.encoded.x[1].tolist()) == b"o be" and data.classes[data.encoded.y[0]] == "e"
    for content in ('{"users": []}', "[" * 10**5):
        (tmp_path / "test/0.json").write_text(content)
        with pytest.raises(fo.InputError, match=r"0\.json is not whole JSON with LEAF's"):
            split(source="leaf", path=tmp_path)


def save_images(root, folders, size=(6, 4)):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for shade in range(4):
            colour = (250 - shade, 0, 0) if folder.endswith("red") else (0, 0, 250 - shade)
            Image.new("RGB", size, colour).save(root / folder / f"{size[0]}-{shade}.PNG")


def test_images_by_client_and_class_train_and_predict(tmp_path):
    save_images(tmp_path / "train", ["a/red", "a/blue", "b/red"])
    save_images(tmp_path / "test", ["red", "blue"])
    keys = {"source": "images", "path": tmp_path / "train", "test_path": tmp_path / "test"}
    data = split(**keys)
    assert (data.client_names, data.offsets.tolist()) == (["a", "b"], [0, 8, 12])
    assert_identical(data.encoded.x[0], np.full((4, 6, 3), (0, 0, 250)))
    tables = {"data": keys, "model": {"name": "linear"}, "rounds": 10}
    assert fo.simulation.run(tables, out=tmp_path / "run").metrics["test_accuracy"] == 1
    rows = fo.simulation.load(tmp_path / "run").predict(tmp_path / "test")
    assert rows["prediction"].tolist() == [name.split("/")[-2] for name in rows["file"]]
    with pytest.raises(fo.InputError, match="must hold all its images as CLASS/"):
        split(source="images", path=tmp_path / "run")


def test_images_of_several_sizes_or_in_splits_are_asked_about(tmp_path):
    for size in ((6, 4), (8, 8)):
        save_images(tmp_path / "train", ["red", "blue"], size)
    with pytest.raises(fo.InputError, match="is split into train"):
        split(source="images", path=tmp_path)
    with pytest.raises(fo.InputError, match=r"is 4 by 6, and .* is 8 by 8"):
        split(source="images", path=tmp_path / "train")
    data = split(source="images", path=tmp_path / "train", image_size=[3, 5])
    assert data.encoded.x.shape == (16, 3, 5, 3)


def test_quantity_skew_varies_sizes_and_not_labels():
    data = split(partition="quantity", alpha=0.5, clients=8)
    sizes = np.diff(data.offsets)
    assert sizes.max() > 10 * sizes.min()
    counts = np.bincount(data.encoded.y[data.rows_of(sizes.argmax())])
    assert len(counts) == 10 and counts.max() < 2 * counts.min()


def test_synthetic_has_the_papers_distributions():
    def spreads(**keys):
        data = split(source="synthetic", clients=200, **keys)
        own = [data.encoded.x[data.rows_of(client)] for client in range(200)]
        assert min(map(len, own)) >= 45
        within = np.concatenate([x - x.mean(0) for x in own]).var(0)
        np.testing.assert_allclose(within, np.arange(1, 61) ** -1.2, rtol=0.05)
        return np.std([x.mean() for x in own])

    assert spreads(beta=3) == pytest.approx(3, rel=0.15) and spreads(partition="iid") < 0.01


def test_synthetic_is_drawn_again_from_its_resolved_keys():
    keys = settings.Data(source="synthetic", clients=5)
    first, again = (DataStore().split(own, 0) for own in (keys, DataStore().resolve(keys)))
    assert first.num_clients == 5 and again.fingerprint() == first.fingerprint()


@pytest.mark.tff
def test_tffs_cache_is_never_left_broken(tff, tmp_path, monkeypatch):
    download = mock.MagicMock(headers={})
    download.__enter__.return_value = download
    download.read.side_effect = [lzma.compress(b"SQLite format 3"), ConnectionResetError()]
    monkeypatch.setattr("urllib.request.urlopen", lambda address: download)
    with pytest.raises(fo.InputError, match="Could not download"):
        split(source="tff:emnist", path=tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "emnist_all.sqlite").write_bytes(b"SQLite format 3")
    with pytest.raises(fo.InputError, match=r"emnist_all\.sqlite is damaged.*Delete it"):
        split(source="tff:emnist", path=tmp_path)
