"""What a sweep ends with, as text for a terminal and as HTML for a notebook."""

import html
from collections.abc import Iterator

import pandas as pd

from federated_opt.sweep.reporting import conclusions, condition_table, text_tables
from federated_opt.sweep.reporting.report_input import ReportInput
from federated_opt.sweep.results import labels
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.results.standings import Standings

_Piece = str | list[dict[str, str]]  # A line or a table.


def as_text(found: ReportInput) -> str:
    """Returns the summary with which `fedopt sweep` ends."""
    lines = []
    for piece in _pieces(found):
        if isinstance(piece, str):
            lines.append(piece)
        else:
            lines += text_tables.aligned([list(piece[0]), *(list(row.values()) for row in piece)])
    return "\n".join(lines)


def as_html(found: ReportInput) -> str:
    """Returns the same with real tables, in which users' names stay text."""
    return "\n".join(
        f"<p>{html.escape(piece)}</p>"
        if isinstance(piece, str)
        else pd.DataFrame(piece).replace(r"\+/-", "\u00b1", regex=True).to_html(index=False)
        for piece in _pieces(found)
        if piece
    )


def _pieces(found: ReportInput) -> Iterator[_Piece]:
    standings = found.standings
    yield from _of_trials(standings)
    for ranking in standings.rankings:
        if standings.has_conditions:
            yield from ("", f"Under {ranking.title}:")
        yield from _of_ranking(ranking)
    for figure, rows in condition_table.blocks(standings) if standings.has_conditions else ():
        titles = [figure, *(ranking.title for ranking in standings.rankings)]
        cells = ([label, *(f"{c.text} {c.verdict}".strip() for c in row)] for label, row in rows)
        yield ""
        yield [dict(zip(titles, row, strict=True)) for row in cells]
    yield from (f"Note: {note.text}" for note in found.all_notes if not note.is_a_warning)
    yield from (f"Warning: {note.text}" for note in found.all_notes if note.is_a_warning)


def _of_trials(standings: Standings) -> Iterator[str]:
    window = f" Validation figures average the last {standings.window} evaluations."
    yield f"Trials: {text_tables.tally(standings.trials)}." + window * (standings.window > 1)
    for failed in [trial for trial in standings.trials if trial.status == "failed"][:1]:
        yield f"Trial {failed.name} failed: {failed.reason}"
    # A trial that lost clients may have the best figures, so the summary says why it cannot win.
    lossy = [t for t in standings.trials if t.status == "diverged" and t.dropped_clients]
    for trial in sorted(lossy, key=lambda trial: -trial.dropped_clients)[:3]:
        count = f"{trial.dropped_clients:,} dropped client update(s)"
        yield f"Trial {trial.name} diverged, with {count}: {trial.reason}"


def _of_ranking(ranking: Ranking) -> Iterator[_Piece]:
    if ranking.results and not ranking.condition:
        yield text_tables.trial_table(ranking, most=10)
    if text_tables.has_result_table(ranking):
        yield from () if ranking.condition else ("", f"{text_tables.result_title(ranking)}:")
        yield text_tables.result_table(ranking)
    if (leader := ranking.leader) is None:
        yield conclusions.on_no_winner(ranking)
        return
    if trivial := [f"{n} {figure}" for n, figure in text_tables.trivial_figures(ranking).items()]:
        yield f"The trivial predictor has {' and '.join(trivial)}."
    heading, lead = "Best" if ranking.has_verdicts else "First", conclusions.on_the_lead(ranking)
    yield f"{heading}: trial {leader.name}, {labels.method(leader)}. {lead}"
    yield from filter(None, [conclusions.on_the_choice(ranking), conclusions.on_tuning(ranking)])
