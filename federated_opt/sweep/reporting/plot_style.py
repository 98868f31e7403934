"""What the report's plots have in common."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from federated_opt.sweep.results.ranking import Ranking

WIDTH = 9.5
STYLE = {
    "figure.figsize": (WIDTH, 4.2),
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # Users' names stay text.
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MARKERS = "osD^v<>Ph*"  # They tell lines apart that coincide. A plot has no more lines than these.


def look(number: int) -> dict[str, Any]:
    """Returns the style of a method by its `Entry.number`, whatever its rank or the plot."""
    turn, place = divmod(number, len(MARKERS))
    colour = matplotlib.colormaps["tab20"](2 * place + turn % 2)
    marker = MARKERS[(place + turn) % len(MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 5, "fillstyle": "none"}


class Names:
    """Fits users' names into plots. One that is too long, or cannot be drawn, gets a number.

    Attributes:
        key: The whole name behind each number, for the page to list.
    """

    def __init__(self) -> None:
        self.key: dict[str, int] = {}
        families = matplotlib.rcParams["font.family"]
        paths = (font_manager.findfont(font_manager.FontProperties([name])) for name in families)
        self._fonts = list(map(font_manager.get_font, paths))

    def fit(self, name: str, most: int) -> str:
        """Returns a name in at most so many characters, which no other name is given."""
        text = name if name.isprintable() and name.strip() else repr(name)
        if len(text) <= most and all(map(self._can_draw, text)):
            return text
        mark = f"[{self.key.setdefault(name, len(self.key) + 1)}]"
        drawn = "".join(sign if self._can_draw(sign) else "\u2026" for sign in text)
        drawn = "\u2026".join(filter(None, drawn.split("\u2026"))).strip()
        if len(drawn) > (room := most - len(mark) - 1):  # Long names often differ at their ends.
            drawn = drawn[: room // 2] + "\u2026" + drawn[-((room - 1) // 2) :]
        return f"{drawn} {mark}".strip()

    def _can_draw(self, sign: str) -> bool:
        """Matplotlib has long set scripts that run from the right in the wrong order."""
        is_from_the_right = unicodedata.bidirectional(sign) in ("R", "AL")
        return not is_from_the_right and any(f.get_char_index(ord(sign)) for f in self._fonts)


def annotate(figure: Figure, ranking: Ranking, legend: Mapping[Any, str], names: Names) -> None:
    """Adds the metric's name, a grid, the target, and a legend of these lines."""
    figure.axes[0].set_ylabel(names.fit(ranking.metric.label, 50))
    target = {}
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        if ranking.target is not None:
            target = {axes.axhline(ranking.target, color="black", linestyle=":", lw=1): "target"}
    add_legend(figure, {**legend, **target}, names)


def add_legend(
    figure: Figure, legend: Mapping[Any, str], names: Names, most: int = 44, **options: Any
) -> None:
    """Names lines or bars beside the plot, each in at most so many characters."""
    # Matplotlib leaves out a label that begins with an underscore.
    labels = [" " * label.startswith("_") + names.fit(label, most) for label in legend.values()]
    figure.legend(list(legend), labels, loc="outside right upper", **options)


def use_logarithms(axes: Any, side: str) -> None:
    """Gives the "x" or the "y" axis a logarithmic scale, with plain numbers for labels."""
    axes.set(**{f"{side}scale": "log"})
    # The default labels are written in maths markup, which is off.
    axis = getattr(axes, f"{side}axis")
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(matplotlib.ticker.LogFormatter(minor_thresholds=(1, 0.4)))
