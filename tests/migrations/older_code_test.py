"""What a folder of format 2 or 3 recorded of a function that a program gave."""

import pytest

from federated_opt.simulation.storage import code_copies
from tests.experiment.own_code_test import defined_by, record_of

PROGRAM = '''
import functools

WIDTH = 8


class Block:
    """A block."""

    depth = 2

    @staticmethod
    def size(factor=3, *, extra=(1, 2)):
        # A comment.

        return factor * WIDTH + sum(extra)


def helper(scale):
    def inner():
        return Block.size() + 1

    return scale * inner()


model = functools.partial(lambda n: helper(n) - 4, 7)
'''
# Release 0.3.0 wrote both of these for `model`.
DIGEST = "29de8e679ac25d3dc1ccca9ebec6a85a6a8a2cafbcf5e664071c072927891fea"
COPY = """\
model = functools.partial(lambda n: helper(n) - 4, 7)

def helper(scale):
    def inner():
        return Block.size() + 1

    return scale * inner()

class Block:

# depth = 2

    @staticmethod
    def size(factor=3, *, extra=(1, 2)):
        # A comment.

        return factor * WIDTH + sum(extra)

# WIDTH = 8

# defaults.0.0 = 3

# defaults.1.key = 'extra'

# defaults.1.extra.0 = 1

# defaults.1.extra.1 = 2

# given.0 = 7
"""
NAME = "from_python/model.txt"


def edits(folder, program, copy=COPY):
    (folder / "user_code/from_python").mkdir(parents=True)
    (folder / "user_code" / NAME).write_text(copy)
    code = {NAME: record_of(defined_by(program, folder / "program.py"))}
    return code_copies.edits(folder, {NAME: DIGEST}, code)


def test_unchanged_code_resumes_whatever_its_comments(tmp_path):
    assert edits(tmp_path, PROGRAM.replace("# A comment.", "")) == []


def test_code_that_uses_what_is_now_unchecked_resumes(tmp_path):
    program = PROGRAM.replace("- 4", '- RATES["decay"]') + 'RATES = {"decay": 0.5}\n'
    copy = COPY.replace("- 4", '- RATES["decay"]') + "\n# RATES.decay = 0.5\n"
    assert edits(tmp_path, program, copy) == []


@pytest.mark.parametrize(
    "change",
    [
        ("WIDTH = 8", "WIDTH = 9"),
        ("    depth = 2", ""),
        ("factor=3", "factor=4"),
        ("size() + 1", "size()"),
        (" - 4", ""),
        (", 7)", ", 6)"),
    ],
)
def test_edit_is_noticed(tmp_path, change):
    (edit,) = edits(tmp_path, PROGRAM.replace(*change))
    assert "program.py has changed" in edit
