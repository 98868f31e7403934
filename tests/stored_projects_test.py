"""A project with its own model, a run and a sweep, as each format version stored it."""

import shutil

import pytest

import federated_opt as fo
from tests.helpers import ROOT, assert_close, read_csv

pytestmark = pytest.mark.tff  # Keras 3 draws other initial weights.


@pytest.fixture(params=sorted((ROOT / "tests/stored").glob("project-*")), ids=lambda p: p.name)
def project(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "project")


def edit_the_model(project):
    path = project / "net.py"
    path.write_text(path.read_text().replace("Dense(10)", "Dense(10, kernel_regularizer='l2')"))


def test_run_resumes_and_then_notices_an_edit(project):
    def run(**arguments):
        return fo.simulation.run(project / "experiment.toml", overrides={"rounds": 4}, **arguments)

    rows = read_csv(project / "run/metrics.csv")
    assert_close(run(out=project / "run").weights, run().weights, 1e-5)
    uncounted = {"bytes_up": "", "bytes_down": ""}
    assert read_csv(project / "run/metrics.csv")[:2] == [{**row, **uncounted} for row in rows]
    edit_the_model(project)
    with pytest.raises(fo.InputError, match=r"net.py has changed"):
        run(out=project / "run")


def test_sweep_extends_and_then_notices_an_edit(project):
    def sweep():
        experiment, out = project / "experiment.toml", project / "sweep"
        return fo.sweep.run(experiment, overrides={"sweep.trials": 3}, out=out)

    rows = read_csv(project / "sweep/trials.csv")
    assert fo.sweep.report(project / "sweep").exists()
    assert sweep().best["model"]["name"] == f"{project}/net.py:build"
    assert read_csv(project / "sweep/trials.csv")[:-1] == [{**row, "rounds": "2"} for row in rows]
    edit_the_model(project)
    with pytest.raises(fo.InputError, match=r"net.py has changed"):
        sweep()
