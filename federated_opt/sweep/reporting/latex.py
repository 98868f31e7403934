"""The leaderboard as a LaTeX table."""

from federated_opt.sweep.reporting import text_tables
from federated_opt.sweep.reporting.figures import MAKER
from federated_opt.sweep.results.ranking import Ranking

_ESCAPES = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[*"},  # After a line break they would be its options.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def table(ranking: Ranking) -> str:
    """Returns a `tabular` with a row for each candidate, or for each group of runs."""
    rows = text_tables.finalist_table(ranking)
    columns = [name for name in rows[0] if name not in ("trial", "run", "settings")]
    for row, finalist in zip(rows, ranking.finalists, strict=True):
        row["method"] = ranking.label(finalist)
    return "\n".join(
        [
            f"% Written by {MAKER}. Means and standard deviations over seeds.",
            r"% It needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
            r"\toprule",
            _line([name.replace("_", " ").capitalize() for name in columns]),
            r"\midrule",
            *(_line([row[name] for name in columns]) for row in rows),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )


def _line(cells: list[str]) -> str:
    escaped = (" ".join(cell.split()).translate(_ESCAPES) for cell in cells)
    return " & ".join(escaped).replace("+/-", r"$\pm$") + r" \\"
