"""`report`: the Python function behind `fedopt report`."""

import base64
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import jinja2

from federated_opt.core.errors import InputError
from federated_opt.simulation.storage import files
from federated_opt.sweep.reporting import plots, report_input, snippet, text_tables
from federated_opt.sweep.results import outcomes

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("federated_opt.sweep.reporting", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_MOST_ROWS = 15
_MOST_PROBLEMS = 200


def report(
    folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes one HTML file that opens offline, with its plots also as PNG files beside it.

    Args:
        folders: One sweep folder, or one or more run folders. Runs that differ only in their seed
            are shown as one, with a band.
        out: The HTML file. The default is `report.html` in the first folder.

    Returns:
        The path of the HTML file.

    Raises:
        InputError: If a folder holds no finished run or trial.
    """
    paths = (
        [Path(folders)] if isinstance(folders, str | os.PathLike) else [Path(f) for f in folders]
    )
    found = report_input.read(paths)
    target = paths[0] / "report.html" if out is None else Path(out)
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"`--out` must name an .html file, found {str(target)!r}.")
    target.parent.mkdir(parents=True, exist_ok=True)

    images = {}
    for name, png in _draw(found).items():
        with files.replacing(target.with_name(f"{target.stem}-{name}.png")) as file:
            file.write(png)
        images[name] = base64.b64encode(png).decode()
    ranking, best = found.ranking, found.ranking.best
    page = _TEMPLATES.get_template("report.html.jinja").render(
        found=found,
        metric=ranking.metric.name,
        trivial=text_tables.trivial_figures(ranking),
        tally=text_tables.tally(ranking.trials),
        best=best,
        best_figures=best and text_tables.figures(best, ranking.metric),
        snippet=best and snippet.for_tff(best, found.data.get("client_sizes")),
        confidence=ranking.confidence(),
        rows=text_tables.trial_table(ranking, _MOST_ROWS, found.is_sweep),
        finalists=text_tables.finalist_table(ranking) if found.is_sweep else [],
        finalist_title=text_tables.finalist_title(ranking),
        problems=[trial for trial in ranking.trials if trial.score is None][:_MOST_PROBLEMS],
        images=images,
    )
    files.write_text(target, page)
    return target


def _draw(found: report_input.ReportInput) -> dict[str, bytes]:
    ranking = found.ranking
    finished, metric = ranking.trials, ranking.metric
    shown = outcomes.ranked(ranking.finalists, metric)
    labels = [outcome.optimizers for outcome in shown]
    if len(ranking.winners) == 1 or not found.is_sweep:
        shown = outcomes.ranked(finished, metric)[: 6 if found.is_sweep else None]
        labels = [f"trial {o.name}" if found.is_sweep else o.name for o in shown]
    images = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page lists the names as text.
        if shown:
            images["curves"] = plots.render(plots.learning_curves, ranking, shown, labels)
        if ranking.winners and ranking.roles_with_swept_rate:
            images["sensitivity"] = plots.render(plots.rate_sensitivity, ranking)
        if sum(outcome.status != "failed" for outcome in finished) > 1:
            images["rates"] = plots.render(plots.heat_maps, finished, metric)
        if found.clients:
            images["clients"] = plots.render(
                plots.client_scores, found.clients.metric, found.clients.scores
            )
        images["labels"] = plots.render(plots.label_distribution, found.data["label_distribution"])
    return images
