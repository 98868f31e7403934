"""Runs the examples in the manual, the docstrings and simulations/."""

import doctest
import inspect
import re
import runpy

import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.core import registry
from federated_opt.simulation import experiment_file
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ROOT / "simulations/examples"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.tff
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_in_the_manual(tff, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "RULES", dict(registry.RULES))
    scope = {
        "__name__": __name__,
        "model_fn": runpy.run_path(str(EXAMPLES / "digits.py"))["model_fn"],
    }
    exec("\n".join(blocks(page, "python")), scope)


@pytest.mark.parametrize(
    "text", [text for page in PAGES for text in blocks(page, "toml")], ids=lambda _: ""
)
def test_experiments_in_the_manual(text, monkeypatch):
    monkeypatch.chdir(ROOT)
    tables = experiment_file.tomllib.loads(text)
    if "sweep" in tables:
        result = fo.sweep.run(tables, overrides={"rounds": 1, "sweep.trials": 1, "sweep.seeds": 1})
        assert result.best
    else:
        assert fo.simulation.run(tables, overrides={"rounds": 2}).status == "completed"


def test_docstring_examples():
    runner, finder = doctest.DocTestRunner(), doctest.DocTestFinder()
    for name in fo.__all__:
        if inspect.isfunction(function := getattr(fo, name)):
            for test in finder.find(function, name, globs={"fo": fo, "tf": tf}):
                runner.run(test)
    assert runner.failures == 0 and runner.tries > 20


def test_optimizers_page_is_current():
    assert (
        runpy.run_path(str(ROOT / "docs/generate.py"))["page"]()
        == (ROOT / "docs/optimizers.md").read_text()
    )


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize(
    "path",
    [
        p
        for kind in ("optimizers", "algorithms")
        for p in sorted((ROOT / "simulations" / kind).glob("*.toml"))
    ],
    ids=lambda p: p.stem,
)
def test_experiment_file_learns(path):
    assert fo.simulation.run(path).metrics["test_accuracy"] > 0.88


@pytest.mark.parametrize(
    "path", sorted((ROOT / "simulations/sweeps").glob("*.toml")), ids=lambda p: p.stem
)
def test_sweep_file_runs(path):
    result = fo.sweep.run(path, overrides={"rounds": 1, "sweep.seeds": 1})
    assert result.best and all(trial["status"] != "failed" for trial in result.trials)


@pytest.mark.tff
@pytest.mark.parametrize("name", ["server_optimizer", "client_training", "sweep_hparams"])
def test_stock_tff_script_learns(tff, name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    accuracies = re.findall(r"accuracy (\S+)", capsys.readouterr().out)
    assert max(map(float, accuracies)) > 0.75
    assert len(set(accuracies)) > (name == "sweep_hparams")
