"""Turns an experiment with a `[sweep]` table into what will be searched, and checks it."""

import copy
import dataclasses
import itertools
import json
import math
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from federated_opt.core.errors import InputError, log
from federated_opt.simulation import trainer
from federated_opt.simulation.experiment import metric_names, user_code
from federated_opt.simulation.experiment.settings import VALIDATION_FRACTION_IN_SWEEPS, Experiment
from federated_opt.simulation.given import Given
from federated_opt.sweep.planning import dimensions, requests
from federated_opt.sweep.planning.candidates import Candidate, Point, make_candidates
from federated_opt.sweep.planning.dimensions import Interval, Sweep

_TRIALS = 20

# What `Candidate.to_plain` gave for each candidate: at first, and after each widening.
RecordedSpaces = Sequence[Sequence[Mapping[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a sweep searches.

    Attributes:
        base: The experiment without its `[sweep]` table.
        settings: That table, with its sampler and its number of trials filled in.
        candidates: The methods that are compared.
        earlier_candidates: Those before each widening of a grid, whose trials keep their numbers.
    """

    base: dict[str, Any]
    settings: Sweep
    candidates: list[Candidate]
    earlier_candidates: Sequence[list[Candidate]] = ()

    @property
    def keys(self) -> list[str]:
        """The swept keys, in the order of the table's columns."""
        return list(
            dict.fromkeys(
                name
                for candidate in self.candidates
                for name in (*candidate.fixed, *candidate.space)
            )
        )

    @property
    def can_run_side_by_side(self) -> bool:
        """Whether no trial learns from another, starts TFF's worker, or has its `threads` set."""
        is_adaptive = self.settings.sampler == "tpe" or self.settings.prune
        is_plain = self.base.get("engine", "local") == "local" and "threads" not in self.base
        return is_plain and not is_adaptive and not {"engine", "threads"} & set(self.keys)

    def schedule(self) -> list[tuple[Candidate, Point]]:
        """Returns each trial's candidate and, for a grid, its point. Candidates take turns."""
        if self.settings.sampler != "grid":
            return [
                (candidate, {})
                for candidate in itertools.islice(
                    itertools.cycle(self.candidates), self.settings.trials
                )
            ]
        trials: dict[frozenset, tuple[Candidate, Point]] = {}
        for candidates in (*self.earlier_candidates, self.candidates):
            columns = [
                zip(itertools.repeat(candidate), candidate.grid()) for candidate in candidates
            ]
            for candidate, point in filter(None, itertools.chain(*itertools.zip_longest(*columns))):
                values = {**candidate.fixed, **point}.items()
                identity = frozenset((name, dimensions.as_param(v)) for name, v in values)
                trials.setdefault(identity, (candidate, point))
        return list(trials.values())

    def probes(self) -> list[Experiment]:
        """Returns experiments that together use every listed value, the first trial's first."""
        return [Experiment.parse(p) for candidate in self.candidates for p in candidate.probes()]

    def resumed(self, recorded: RecordedSpaces) -> "Plan":
        """Returns the plan with a folder's recorded spaces, since declared ranges can change."""
        *earlier, candidates = self._restore(recorded)
        return dataclasses.replace(self, candidates=candidates, earlier_candidates=earlier)

    def widened(self, recorded: RecordedSpaces) -> "Plan | None":
        """Returns the plan as an extension of a folder's grid, or `None` if it drops any trial."""
        by_recorded_candidate = [
            self._candidate_with(candidate["fixed"]) for candidate in recorded[-1]
        ]
        if self.settings.sampler != "grid" or None in by_recorded_candidate:
            return None
        earlier = self._restore(recorded)
        pairs = zip(by_recorded_candidate, earlier[-1], strict=True)
        if not all(candidate and candidate.covers(old) for candidate, old in pairs):
            return None
        candidates = [
            dataclasses.replace(candidate, widenings=len(earlier)) for candidate in self.candidates
        ]
        return dataclasses.replace(self, candidates=candidates, earlier_candidates=earlier)

    def _candidate_with(self, fixed: Point) -> Candidate | None:
        return next((candidate for candidate in self.candidates if candidate.fixed == fixed), None)

    def _restore(self, recorded: RecordedSpaces) -> list[list[Candidate]]:
        def restore(record: Mapping[str, Any], widenings: int) -> Candidate:
            space = {name: dimensions.parse(name, entry) for name, entry in record["space"].items()}
            candidate = typing.cast(Candidate, self._candidate_with(record["fixed"]))
            return dataclasses.replace(candidate, space=space, widenings=widenings)

        return [
            [restore(candidate, count) for candidate in candidates]
            for count, candidates in enumerate(recorded)
        ]


def make(tables: Mapping[str, Any], given: Given | None = None) -> Plan:
    """Plans a sweep, and refuses one in which any setting is invalid."""
    base = copy.deepcopy({name: value for name, value in tables.items() if name != "sweep"})
    if not isinstance(tables.get("sweep", {}), Mapping):
        raise InputError("`sweep` is a table: write [sweep] and its keys below it.")
    try:
        json.dumps(tables)
    except TypeError as error:
        raise InputError(
            f"A sweep stores its settings, so they must be plain values: {error}."
        ) from error
    sweep = Sweep.parse(tables.get("sweep", {}))
    experiment = Experiment.parse(base)
    if experiment.tensorboard or experiment.checkpoint_every:
        log.warning(
            "Trials write no run folders, so `tensorboard` and `checkpoint_every` only reach "
            "best.toml."
        )
    base.setdefault("data", {}).setdefault("validation_fraction", VALIDATION_FRACTION_IN_SWEEPS)

    if _needs_asking_for(sweep.metric, experiment.model.metrics or []):
        base.setdefault("model", {})["metrics"] = [*(experiment.model.metrics or []), sweep.metric]

    given = given or Given()
    asked, shared = requests.read(sweep)
    is_a_grid = requests.is_a_grid(asked, shared) and sweep.trials is None
    sampler = sweep.sampler or ("grid" if is_a_grid else "tpe")
    candidates = make_candidates(base, asked, shared, sampler == "grid", given)
    trials = _count_trials(candidates, sweep, sampler)
    for candidate in candidates:
        for probe in candidate.probes():
            checked, _ = trainer.prepare(Experiment.parse(probe), given)
            if checked.fine_tune.steps is not None and sweep.score_window > 1:
                raise InputError(
                    "A trial is scored once, after [fine_tune]; remove `sweep.score_window`."
                )
            if not checked.data.validation_fraction:
                raise InputError(
                    "Trials are ranked on validation data; set `data.validation_fraction` above 0."
                )
    return Plan(base, dataclasses.replace(sweep, sampler=sampler, trials=trials), candidates)


def _needs_asking_for(metric: str | None, asked: Sequence[str]) -> bool:
    """Returns whether trials would not compute the sweep's metric unless it is added to these."""
    is_ours = metric in (*metric_names.FOR_CLASSES, *metric_names.FOR_VALUES)
    is_computed = metric in (*metric_names.ALWAYS_COMPUTED, *asked)
    return (is_ours or user_code.is_reference(metric)) and not is_computed


def _count_trials(candidates: list[Candidate], sweep: Sweep, sampler: str) -> int | None:
    ranges = [
        (k, d)
        for candidate in candidates
        for k, d in candidate.space.items()
        if isinstance(d, Interval)
    ]
    for name, interval in ranges:
        if (sampler == "grid") != (interval.points is not None):
            fix = "needs `points = N`" if sampler == "grid" else "takes no `points`"
            raise InputError(f"With the {sampler} sampler, the range of `{name}` {fix}.")
    if sampler == "grid":
        sizes = [
            math.prod(len(d.grid()) for d in candidate.space.values()) for candidate in candidates
        ]
        if (size := sum(sizes)) > dimensions.MAX_TRIALS:
            raise InputError(
                f"The grid has {size:,} trials, and the limit is {dimensions.MAX_TRIALS:,}. List "
                'fewer values, or set sweep.sampler = "tpe".'
            )
        if sweep.trials is not None:
            log.warning("`sweep.trials` is not used: the grid has %d trials.", size)
        if len(set(sizes)) > 1:
            log.warning(
                "The budgets are not equal: optimizers get from %d to %d trials.",
                min(sizes),
                max(sizes),
            )
        return None
    trials = math.ceil((sweep.trials or _TRIALS) / len(candidates)) * len(candidates)
    if sweep.trials not in (None, trials):
        log.warning(
            "Running %d trials, so that each of %d optimizer choices gets as many.",
            trials,
            len(candidates),
        )
    return trials
