import pytest

from tests.sweep.grids import sweep


@pytest.fixture(scope="session")
def grid(tmp_path_factory):
    return sweep(out=tmp_path_factory.mktemp("grid"))
