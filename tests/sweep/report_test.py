"""The HTML report and its snippet."""

import base64
import html
import re
import shutil

import pandas as pd
import pytest

import federated_opt as fo
from federated_opt.simulation.storage import files
from tests.helpers import snapshot
from tests.optimizers.own_rules_test import rule_with
from tests.sweep.grids import sweep

HOSTILE = "<script>alert(1)</script>$\\frac$"


def snippet_in(page):
    return html.unescape(re.search(r'<pre id="snippet">(.*?)</pre>', page.read_text(), re.S)[1])


def test_sweep_report_is_self_contained(grid, tmp_path):
    page = fo.sweep.report(grid.folder, out=tmp_path / "page.html").read_text()
    embedded = {
        base64.b64decode(image)
        for image in re.findall(r'src="data:image/png;base64,([^"]+)"', page)
    }
    assert embedded == {
        (tmp_path / f"page-{n}.png").read_bytes()
        for n in ("curves", "bytes", "sensitivity", "rates", "labels")
    }
    assert page.count("src=") == 5 and "href=" not in page
    assert f"{grid.winners[0]['score']:.4f} \u00b1 {grid.winners[0]['score_std']:.4f}" in page
    assert "3 completed, 3 diverged" in page


@pytest.mark.tff
def test_snippet_builds_the_same_optimizers_in_tff(tff, tmp_path):
    from tests.optimizers import tff_contract_test

    tables = {
        "rounds": 1,
        "client": {
            "proximal": {"mu": 0.1},
            "learning_rate": {"schedule": "inverse_time", "value": 0.1, "decay_rate": 1},
        },
        "server": {
            "optimizer": "one_cycle_adamw",
            "weight_decay_mask": "matrices",
            "cautious": True,
            "partition": {"mask": "matrices", "otherwise": {"optimizer": "adam"}},
        },
    }
    fo.simulation.run(tables, out=tmp_path)
    scope = {"model_fn": tff_contract_test.variable_model(tff)}
    exec(snippet_in(fo.sweep.report(tmp_path)), scope)
    assert (
        scope["client_optimizer"].get_config()
        == fo.proximal(fo.build_sgdm(fo.schedules.InverseTime(0.1, 1)), 0.1).get_config()
    )
    parts = [part.name for part in scope["server_optimizer"].parts]
    assert parts == ["one_cycle_adamw", "adam", "partition", "cautious"]
    assert tff_contract_test.train(scope["process"]).finalizer["step"] == 2


@pytest.mark.parametrize("name", ["halving", "adam"])
def test_snippet_calls_the_builder_of_a_registered_rule(name, tmp_path):
    rule_with(lambda weight, gradient: gradient / 2, name)
    tables = {"rounds": 1, "client": {"optimizer": "RMSprop"}, "server": {"optimizer": name}}
    fo.simulation.run(tables, out=tmp_path)
    snippet = snippet_in(fo.sweep.report(tmp_path))
    assert f"server_optimizer = build_{name}(" in snippet
    assert "client_optimizer = fo.build_rmsprop(" in snippet


def test_runs_are_grouped_by_seed_and_names_stay_text(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text(
        "site,a,y\n" + "".join(f"{HOSTILE}{i % 3},{i},{HOSTILE}{i % 2}\n" for i in range(30))
    )
    tables = {
        "rounds": 2,
        "data": {"source": "csv", "path": table, "client": "site"},
        "model": {"name": "linear"},
    }
    folders = [
        fo.simulation.run(
            {**tables, "seed": seed, "client": {"learning_rate": rate}},
            out=tmp_path / f"<b>{seed}{rate}",
        ).folder
        for seed, rate in ((0, 0.1), (1, 0.1), (0, 1e9))
    ]
    page = fo.sweep.report(folders).read_text()
    assert (
        "<script" not in page
        and "<b>0" not in page.replace("<b>0.", "")
        and "&lt;script&gt;" in page
    )
    assert "1 completed, 1 diverged" in page and "<b>2</b>" in page
    assert "trivial predictor, test set" in page and "Worst client: &lt;script&gt;" in page
    assert (folders[0] / "report-clients.png").is_file()


def test_report_when_nothing_completed(tmp_path):
    assert sweep({"server.learning_rate": [1e6, 1e7]}, out=tmp_path).best is None
    assert "Nothing completed" in fo.sweep.report(tmp_path).read_text()


def test_wrong_folders_are_refused(grid, tmp_path):
    with pytest.raises(fo.InputError, match="neither a run folder nor a sweep folder"):
        fo.sweep.report(tmp_path)
    with pytest.raises(fo.InputError, match=r"\.html file"):
        fo.sweep.report(grid.folder, out=grid.folder / "trials.csv")


def test_csv_cells_are_never_formulas():
    assert (
        files.csv_lines([["=1+1", "@x", " -x", "+x", -1.5, "x"]]) == "'=1+1,'@x,' -x,'+x,-1.5,x\n"
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two rates with one seed run twice, and one run that holds out other rows."""
    folder, tables = tmp_path_factory.mktemp("runs"), {"rounds": 12, "eval_every": 2}
    changes = {"a": {}, "b": {"client.learning_rate": 0.06}, "other": {"data.test_seed": 1}}
    for name, overrides in changes.items():
        fo.simulation.run(
            {**tables, "model": {"name": "linear"}}, overrides=overrides, out=folder / name
        )
    for name in "ab":
        shutil.copytree(folder / name, folder / f"{name}_again")
    return folder


def test_seed_counts_once_and_other_rows_are_pointed_out(runs, tmp_path):
    page = fo.sweep.report(
        [runs / n for n in ("a", "a_again", "b", "b_again")], out=tmp_path / "r.html"
    )
    text = page.read_text()
    assert "clear lead" not in text and "left out: a_again, b_again" in text
    assert "Model: linear." in text and "different rows" not in text
    assert "different rows" in fo.sweep.report([runs / "a", runs / "other"], out=page).read_text()


def test_resorted_tables_give_the_same_report(runs, tmp_path):
    folder = shutil.copytree(runs / "a", tmp_path / "a")
    before = fo.sweep.report(folder).read_text()
    for name in ("metrics.csv", "clients.csv"):
        header, *rows = (folder / name).read_text().splitlines()
        (folder / name).write_text("\r\n".join([header, *reversed(rows), ",,"]), "utf-8-sig")
    assert fo.sweep.report(folder).read_text() == before


@pytest.mark.parametrize("name", ["page.html", "page-table.tex", "page-curves.png"])
def test_file_that_is_not_a_reports_is_never_overwritten(runs, tmp_path, name):
    (tmp_path / name).write_text("My notes on federated-opt.")
    with pytest.raises(fo.InputError, match="is not from a report"):
        fo.sweep.report(runs / "a", out=tmp_path / "page.html")
    assert snapshot(tmp_path) == {name: b"My notes on federated-opt."}


def test_parts_for_a_paper_hold_the_sweeps_figures(grid, tmp_path):
    fo.sweep.report(grid.folder, out=tmp_path / "r.html")
    best, curves = grid.winners[0], pd.read_csv(grid.folder / "curves.csv")
    last = curves[(curves["trial"] == best["trial"]) & (curves["round"] == 4)]
    assert last["seed"].tolist() == [0, 1]
    assert last["validation_accuracy"].mean() == pytest.approx(best["score"])
    # Four clients get and send 650 weights of 4 bytes, in each of four rounds.
    assert set(last["bytes"]) == {4 * 2 * 650 * 4 * 4}
    pd.testing.assert_frame_equal(grid.history_frame(), curves)
    assert grid.trials_frame()["rounds"].max() == 8
    assert grid.leaderboard_frame()["method"].tolist() == ["FedOpt (adamw server)", "FedAvg"]
    table = (tmp_path / "r-table.tex").read_text()
    assert rf"FedOpt (adamw server) & {best['score']:.4f} $\pm$" in table and r"95\%" in table
    assert (tmp_path / "r-curves.pdf").read_bytes().startswith(b"%PDF")
    assert grid.figures().keys() == fo.sweep.figures(grid.folder).keys()
    line = grid.figures()["curves"].axes[0].lines[0]
    assert line.get_ydata()[-1] == pytest.approx(best["score"])


def test_method_that_diverged_stays_in_the_tables(runs, tmp_path):
    tables = {"rounds": 12, "model": {"name": "linear"}, "server": {"learning_rate": 1e38}}
    fo.simulation.run(tables, out=tmp_path / "lost")
    fo.sweep.report([runs / "a", tmp_path / "lost"], out=tmp_path / "r.html")
    assert "FedAvg (lost) & diverged" in (tmp_path / "r-table.tex").read_text()
    candidates = {"Fine": {"server": {"learning_rate": [1]}}}
    candidates["Lost"] = {"server": {"learning_rate": [1e38]}}
    result = fo.sweep.run({**tables, "rounds": 2, "sweep": {"candidates": candidates}})
    assert "For Lost, no trial completed." in result.warnings


def test_score_on_target_is_drawn_at_its_value():
    def train(trial):
        yield from [{"loss": trial.client_optimizer.get_config()["learning_rate"]}] * trial.rounds

    space = {"client.learning_rate": [0.1, 0.11, 0.12, 0.13, 0.14, 0.15, 0.16, 0.5, 0.9]}
    result = fo.sweep.run({"rounds": 1, "sweep": {"space": space, "target": 0.6}}, pipeline=train)
    drawn = result.figures()["sensitivity"].axes[0].lines[0].get_ydata()
    assert drawn[-2] == 0.5 and pd.isna(drawn[-1])
