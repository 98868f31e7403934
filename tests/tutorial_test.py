"""Follows docs/tutorial.md: saves its files, runs its commands, and compares what they print."""

import re
import runpy
import shlex
import shutil
import subprocess

import pytest

from federated_opt import cli
from tests.helpers import ROOT

BLOCKS = re.findall(
    r"```(\w+)(?: file=(\S+))?\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S
)
NUMBER = r"\d[\d.]*(?:e-?\d+)?"


def execute(command):
    program, *arguments = shlex.split(command)
    if program == "fedopt":
        assert cli.main(arguments) == 0
    elif program == "python":
        runpy.run_path(*arguments)
    else:
        subprocess.run([program, *arguments], check=True)


def outline(line):
    """Leaves out what may differ between machines: figures, and which round was the best."""
    return re.sub(NUMBER, "#", re.sub(r" \(at best .*?\)", "", line)).split()


def accuracies(text):
    return [float(figure) for figure in re.findall(r"test.accuracy:? (\d\.\d+)", text)]


@pytest.mark.tff
def test_commands_print_what_the_page_shows(tff, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.entry, "_show_notes", lambda: None)  # It would outlast the test.
    shutil.copy(ROOT / "simulations/data/heart_disease.csv", tmp_path)
    for language, name, text in BLOCKS:
        if name:
            with open(name, "a") as file:
                file.write(text)
        for session in text.split("$ ")[1:] if language == "console" else ():
            command, *shown = session.splitlines()
            execute(command)
            printed = capfd.readouterr().out
            for line in shown:
                # The order of a leaderboard's rows depends on rounding.
                if line != "..." and not line[0].isdigit():
                    assert outline(line) in map(outline, printed.splitlines()), (line, printed)
            if expected := accuracies("\n".join(shown)):
                assert accuracies(printed) == pytest.approx(expected, abs=0.05)
    assert (tmp_path / "stock_tff.py").exists()
