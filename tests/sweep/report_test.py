"""The HTML report and its snippet."""

import base64
import html
import re

import pytest

import federated_opt as fo
from federated_opt.simulation.storage import files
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
        for n in ("curves", "sensitivity", "rates", "labels")
    }
    assert page.count("src=") == 4 and "href=" not in page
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
        "server": {"optimizer": "one_cycle_adamw", "weight_decay_mask": "matrices"},
    }
    fo.simulation.run(tables, out=tmp_path)
    scope = {"model_fn": tff_contract_test.variable_model(tff)}
    exec(snippet_in(fo.sweep.report(tmp_path)), scope)
    assert (
        scope["client_optimizer"].get_config()
        == fo.proximal(fo.build_sgdm(fo.schedules.InverseTime(0.1, 1)), 0.1).get_config()
    )
    assert tff_contract_test.train(scope["process"]).finalizer["step"] == 2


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
