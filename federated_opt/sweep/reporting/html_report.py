"""`report`: the Python function behind `fedopt report`."""

import base64
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import jinja2
from matplotlib.figure import Figure

from federated_opt.core.errors import InputError, listing
from federated_opt.migrations import older_sweeps
from federated_opt.simulation.storage import files
from federated_opt.sweep.reporting import (
    conclusions,
    condition_table,
    latex,
    report_input,
    run_folders,
    snippet,
    text_tables,
)
from federated_opt.sweep.reporting import figures as plots
from federated_opt.sweep.reporting.plot_style import Names
from federated_opt.sweep.results import labels, outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.storage import result_rows, sweep_folder

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("federated_opt.sweep.reporting", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)

Folders: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def report(folders: Folders, *, out: str | os.PathLike[str] | None = None) -> Path:
    """Writes one HTML file that opens offline, and beside it the parts for a paper.

    Those are each plot as PNG and as PDF, the leaderboard as LaTeX, and the curves as CSV.

    Args:
        folders: One sweep folder, or one or more run folders. Runs that differ only in their seed
            are shown as one, with a band.
        out: The HTML file. The default is `report.html` in the first folder.

    Returns:
        The path of the HTML file.

    Raises:
        InputError: If a folder holds no finished run or trial, or a file that is no report's would
            be overwritten.
    """
    paths = _paths(folders)
    found = read(paths)
    target = paths[0] / "report.html" if out is None else Path(out)
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"`--out` must name an .html file, found {str(target)!r}.")

    standings, names = found.standings, Names()
    drawn = plots.draw(found, names)
    parts = {
        f"{n}.{kind}": plots.saved(f, kind) for n, f in drawn.items() for kind in ("png", "pdf")
    }
    if any(trial.score is not None for trial in standings.trials):
        parts["table.tex"] = latex.table(standings).encode()
        parts["curves.csv"] = result_rows.as_csv(result_rows.of_curves(standings)).encode()
    images = {name: base64.b64encode(parts[f"{name}.png"]).decode() for name in drawn}
    contents = {target.with_name(f"{target.stem}-{name}"): part for name, part in parts.items()}
    contents = {target: page(found, images, names.key).encode(), **contents}
    for path in contents:
        if path.exists() and not _is_of_a_report(path, target):
            raise InputError(f"{path} exists, and is not from a report. Choose another `--out`.")
    target.parent.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        with files.replacing(path) as file:
            file.write(content)
    return target


def figures(folders: Folders) -> dict[str, Figure]:
    """Returns the plots of `report` as Matplotlib figures, by name. It writes nothing.

    The names are `curves`, `bytes`, `sensitivity`, `rates`, `clients` and `labels`, as far as they
    apply to these folders. With `[sweep.across]` there is `conditions`, and each of the others ends
    in its condition, as in `curves-data.alpha=0.1`.
    """
    return plots.draw(read(_paths(folders)))


def read(folders: Sequence[Path]) -> report_input.ReportInput:
    """Reads one sweep, or any number of runs."""
    has_sweep = any((folder / sweep_folder.RECORD).exists() for folder in folders)
    if not folders or (has_sweep and len(folders) > 1):
        raise InputError("A report covers one sweep folder, or one or more run folders.")
    return report_input.of_sweep(folders[0]) if has_sweep else run_folders.read(folders)


def _paths(folders: Folders) -> list[Path]:
    return [Path(folders)] if isinstance(folders, str | os.PathLike) else list(map(Path, folders))


def _is_of_a_report(path: Path, target: Path) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    if path == target:
        return f": {plots.MAKER} report</title>".encode() in content
    if path.suffix == ".csv":
        return re.match(rb"(trial|run),method,seed,round,", content) is not None
    marks = (
        f"{key}{plots.MAKER}".encode() for key in ("Software\0", "/Creator (", "% Written by ")
    )
    return any(mark in content for mark in marks) or older_sweeps.is_image_of(content, target)


def page(found: report_input.ReportInput, images: dict[str, str], key: dict[str, int]) -> str:
    """Returns the HTML, given the PNG of each plot in base 64, and the names that they number."""
    standings = found.standings
    shown = [result for ranking in standings.rankings for result in ranking.results]
    return _TEMPLATES.get_template("report.html.jinja").render(
        found=found,
        labels=labels,
        tables=text_tables,
        conclusions=conclusions,
        condition_table=condition_table,
        model=listing(dict.fromkeys(map(labels.model, shown or standings.trials)), most=4),
        to_paste=_to_paste,
        snippet=snippet.for_tff,
        suffix=plots.suffix,
        images=images,
        key=key,
    )


def _to_paste(ranking: Ranking) -> Outcome | None:
    """Returns the recommended result, or else the best that has a federated process."""
    completed = [ranking.best, *outcomes.ranked(ranking.results, ranking.metric)]
    return next((result for result in completed if result and labels.is_federated(result)), None)
