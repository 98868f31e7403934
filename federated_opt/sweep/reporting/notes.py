"""What a reader must know beside the figures."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from federated_opt.core.errors import listing
from federated_opt.experiment import metric_names, verdicts
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.results import labels, outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking

# A seed is luck, and less privacy always scores better, so their best value is no finding.
_NO_FINDINGS = ("seed", "aggregator.epsilon", "aggregator.noise_multiplier", "aggregator.delta")
# Keys that end like this are counts, whose range cannot be widened below 1.
_COUNTS = ("steps", "epochs", "batch_size", "sync_period", "precondition_frequency", "patience")


class Note(NamedTuple):
    """A sentence, and whether it bears on the recommendation itself."""

    text: str
    is_about_the_winner: bool = True


def of_any(ranking: Ranking) -> list[Note]:
    """Returns what holds for a sweep and for runs alike."""
    best, found = ranking.best, []
    if warning := best and _against_trivial(best, ranking.metric):
        found.append(Note(warning))
    completed = [trial for trial in ranking.trials if trial.score is not None]
    if len({frozenset(s.rows for s in t.seeds) for t in completed if t.seeds[0].rows}) > 1:
        text = (
            "These were scored on different rows, so their figures cannot be ranked against each "
            "other. Give all the same data, split and seeds."
        )
        found.append(Note(text))
    if any("fine_tune" in trial.experiment for trial in ranking.trials):
        found.append(Note("Where [fine_tune] is set, the final figures are those after it.", False))
    for finalist in ranking.finalists:
        # Such a seed widens the interval, so its verdict may well be "undecided".
        if 0 < (failures := _seeds_without_gain(finalist, ranking.metric)) < len(finalist.scores):
            text = f"{failures} of {len(finalist.scores)} seeds did not beat the trivial predictor."
            found.append(_about(ranking, finalist, text))
        if finalist.score is not None and (count := finalist.dropped_clients):
            text = f"{count:,} client update(s) were not finite, and were dropped."
            found.append(_about(ranking, finalist, text))
        if changes := labels.changes(finalist):
            text = f"the first settings did not hold throughout: {listing(changes, most=8)}."
            found.append(_about(ranking, finalist, text))
    return found + _about_privacy(ranking)


def of_sweep(ranking: Ranking, spaces: Sequence[Mapping[str, Any]]) -> list[Note]:
    """Adds notes on winners that did not hold or are at the end of a range, and on untuned keys.

    Args:
        ranking: The sweep's results.
        spaces: What `Plan.spaces` gives.
    """
    found = of_any(ranking) + [
        _about(ranking, repeat, f"the best trial {repeat.status} on a fresh seed: {repeat.reason}.")
        for repeat in ranking.finalists
        if repeat.score is None
    ]
    if ranking.metric.is_guessed:
        direction = "maximize" if ranking.metric.higher_is_better else "minimize"
        text = (
            f"An earlier release guessed from the name that {ranking.metric.name} is to be "
            f'{direction}d. If that is right, set sweep.direction = "{direction}". If not, set the '
            "other direction, and start again with another `--out`."
        )
        found.append(Note(text))
    won = {winner.candidate for winner in ranking.winners.values()}
    losers = {t.candidate: t for t in ranking.trials if won and t.candidate not in won}
    found += [_about(ranking, trial, "no trial completed.") for trial in losers.values()]
    untuned = set()
    for winner in ranking.winners.values():
        candidate = next(c for c in spaces if c["fixed"].items() <= winner.point.items())
        own = ranking.by_candidate[winner.candidate]
        for key, dimension in dimensions.parse_all(candidate["space"]).items():
            is_constant = len(own) > 1 and all(t.point[key] == winner.point[key] for t in own)
            if is_constant and dimensions.is_free_range(dimension):
                untuned.add(key)
            elif edge := _about_an_edge(key, dimension, winner, own, candidate.get("widens")):
                found.append(_about(ranking, winner, edge))
    if untuned:
        text = (
            f"Not tuned: {', '.join(sorted(untuned))}. A small budget varies only the learning "
            "rates. To tune the rest, raise it, or give ranges for these keys and for the rates."
        )
        found.append(Note(text))
    return found


def _against_trivial(outcome: Outcome, metric: Metric) -> str | None:
    figures = {metric.name: outcome.score, **outcomes.means([seed.test for seed in outcome.seeds])}
    directions = metric_names.as_recorded(outcome.experiment, outcome.directions)
    directions[metric.name.partition("_")[2]] = metric.higher_is_better
    return verdicts.against_trivial(figures, outcome.trivial, directions)


def _about_an_edge(
    key: str,
    dimension: dimensions.Dimension,
    winner: Outcome,
    trials: Sequence[Outcome],
    widens: bool | None,
) -> str | None:
    """Says so if a value beyond those that were tried may be better still."""
    value = winner.point[key]
    is_tied = any(t.score == winner.score and t.point[key] != value for t in trials)
    is_least = value == 1 and key.endswith(_COUNTS)
    if key in _NO_FINDINGS or is_tied or is_least or not (side := dimension.edge(value)):
        return None
    start = f"the best {key} ({dimensions.show(value)}) is"
    if not widens or isinstance(dimension, dimensions.Choice):
        return f"{start} on the {side} edge of its range; widen the range."
    tried = {trial.point[key] for trial in trials}
    if len(tried) > 1 and value and value == (max if side == "upper" else min)(tried):
        return f"{start} at the {side} end of what was tried; a larger search may go on."
    return None


def _about_privacy(ranking: Ranking) -> list[Note]:
    """Says what each private winner spent, or once what all of them did."""
    winners = list(ranking.winners.values())
    # The figures that are shown are those of the fresh seeds, if there are any.
    spent = [ranking.repeats.get(w.name, w).privacy or w.privacy for w in winners]
    texts = [verdicts.about_privacy(privacy) if privacy else "" for privacy in spent]
    if len(set(texts)) == 1 and texts[0]:
        return [Note(texts[0])]
    return [_about(ranking, w, text) for w, text in zip(winners, texts, strict=True) if text]


def _seeds_without_gain(outcome: Outcome, metric: Metric) -> int:
    return sum(
        not verdicts.beats(seed.score, seed.trivial[metric.name], metric.higher_is_better)
        for seed in outcome.seeds
        if seed.score is not None and metric.name in seed.trivial
    )


def _about(ranking: Ranking, outcome: Outcome, text: str) -> Note:
    is_best = ranking.best is not None and outcome.name == ranking.best.name
    return Note(f"For {ranking.label(outcome)}, {text[0].lower()}{text[1:]}", is_best)
