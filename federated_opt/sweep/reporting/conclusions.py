"""Says in words what a ranking shows, how sure that is, and what would make it surer."""

import math

from federated_opt.core.errors import listing
from federated_opt.sweep.results import gaps, outcomes
from federated_opt.sweep.results.gaps import Gap
from federated_opt.sweep.results.ranking import Ranking


def on_the_lead(ranking: Ranking) -> str:
    """Says how sure the leader's lead is over all rivals, or else over its own other trials."""
    if not ranking.has_verdicts:
        return "There is no verdict."
    has_rivals = len(ranking.results) > 1 or not ranking.is_sweep
    if not has_rivals and ranking.is_confirmed:
        return f"It held on {len(ranking.results[0].scores)} fresh seed(s)."
    if not has_rivals and (entry := ranking.entry(ranking.results[0])).held:
        seeds = 1 + entry.run_off_seeds
        return (
            f"Of the search's {len(entry.finalists)} best trials, it did best over {seeds} seeds."
        )
    if not has_rivals:
        trials = outcomes.ranked(ranking.trials, ranking.metric)
        ranking = Ranking.of_settings(trials, ranking.metric, is_sweep=True)
    found = {
        ranking.label(rival) if has_rivals else f"trial {rival.name}": gap
        for rival in ranking.results
        if (gap := ranking.gap(rival))
    }
    if not found:
        return "There is nothing to compare it with."
    (second, gap), *_ = found.items()
    if not (still_open := {name: gap for name, gap in found.items() if not gap.is_clear}):
        return f"It has a clear lead over all others, and over {second} by {gap}.{_caveat(ranking)}"
    caveat = _caveat(ranking) if len(still_open) < len(found) else ""
    return (
        f"It leads {second} by {gap}. Its lead over {listing(still_open, most=8)} is undecided. "
        f"{_remedy(ranking, next(iter(still_open.values())))}{caveat}"
    )


def _remedy(ranking: Ranking, gap: Gap) -> str:
    more = "raise `sweep.confirm_seeds`" if ranking.is_sweep else "run each with more seeds"
    if gap.interval is None:
        fix = "set `sweep.confirm_seeds` to 5 or more" if ranking.is_sweep else more
        return f"A verdict takes several seeds, with results that differ: {fix}."
    if gap.doubt == "seeds":
        return f"The largest doubt is the spread between seeds: {more}."
    if gap.doubt == "search":
        return (
            "The largest doubt is what the search may have missed: give it more trials or a larger "
            "budget, or ranges that lie closer around the best values."
        )
    if math.isinf(gap.interval[0]):
        return (
            "The largest doubt is the luck of the rows, which could not be measured. That takes "
            "several held-out rows of each class or several held-out clients, and a folder of "
            "this release."
        )
    smoother = "" if ranking.metric.name.endswith("loss") else ", or a smoother metric such as loss"
    return (
        "The largest doubt is the luck of the rows, which more seeds hardly reduce: it takes more "
        f"held-out rows{smoother}."
    )


def _caveat(ranking: Ranking) -> str:
    leader = ranking.leader
    if leader is None or not leader.is_of_a_pipeline or leader.seeds[0].shifts:
        return ""
    return (
        " That holds for the rows that the pipeline scores on. To cover their luck too, yield the "
        "metric as a value for each row."
    )


def on_the_choice(ranking: Ranking) -> str | None:
    """Says why one of several candidates that cannot be told apart is recommended."""
    if (best := ranking.best) is None or not ranking.ties:
        return None
    others = listing((ranking.label(other) for other in ranking.ties if other is not best), most=8)
    return (
        f"Recommended: {ranking.label(best)}. It scores about as well as {others}, and "
        f"{ranking.reason_for_best}."
    )


def on_tuning(ranking: Ranking) -> str | None:
    """Says what the search has gained for the recommended candidate, if that is known."""
    if (best := ranking.best) is None or (default := ranking.entry(best).default) is None:
        return None
    gain, method = ranking.entry(best).gain, ranking.label(best)
    if gain is None:
        return f"At its default settings, {method} {default.status}."
    start = f"At its default settings, {method} has {ranking.metric.name} {default.scored:.4g}"
    if gain <= 0:
        return f"{start}, so tuning gained nothing."
    doubt = "" if gaps.is_gain_clear(ranking.entry(best)) else ", which may be chance"
    return f"{start}, so tuning gained {gaps.rounded(gain, 3)}{doubt}."


def on_no_winner(ranking: Ranking) -> str:
    """Says why there is nothing to recommend, and what to try."""
    if not ranking.is_sweep:
        return "Nothing completed. After divergence, try lower learning rates."
    if not ranking.results:
        return "No trial completed; trials.csv gives the reasons."
    if all(result.status == "failed" for result in ranking.results):
        return "There is no best: every finalist failed on a fresh seed. Mend that, and resume."
    return (
        "There is no best: no finalist held on all fresh seeds. Search lower learning rates, clip "
        "the gradients, or raise `sweep.seeds`, so that the search itself meets more seeds."
    )
