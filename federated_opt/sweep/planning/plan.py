"""Turns an experiment with a `[sweep]` table into what will be searched, and checks it."""

import copy
import dataclasses
import itertools
import json
import math
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from federated_opt.core.errors import InputError
from federated_opt.simulation import trainer
from federated_opt.simulation.data.examples import log
from federated_opt.simulation.experiment import settings
from federated_opt.sweep.planning import arms as arms_of_sweep
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.arms import Arm, Point
from federated_opt.sweep.planning.dimensions import Choice, Interval, Sweep

_TRIALS = 20
_VALIDATION_FRACTION = 0.2

# What `Arm.to_plain` gave for each arm: at first, and after each widening.
RecordedSpaces = Sequence[Sequence[Mapping[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a sweep searches.

    Attributes:
        base: The experiment without its `[sweep]` table.
        settings: That table, with its sampler and its number of trials filled in.
        arms: The rivals.
        earlier_arms: The arms before each widening of a grid. Their trials keep their numbers.
    """

    base: dict[str, Any]
    settings: Sweep
    arms: list[Arm]
    earlier_arms: Sequence[list[Arm]] = ()

    @property
    def keys(self) -> list[str]:
        """The swept keys, in the order of the table's columns."""
        return list(dict.fromkeys(name for arm in self.arms for name in (*arm.fixed, *arm.space)))

    @property
    def can_run_side_by_side(self) -> bool:
        """Whether no trial learns from another, starts TFF's worker, or has its `threads` set."""
        is_adaptive = self.settings.sampler == "tpe" or self.settings.prune
        is_plain = self.base.get("engine", "local") == "local" and "threads" not in self.base
        return is_plain and not is_adaptive and not {"engine", "threads"} & set(self.keys)

    def schedule(self) -> list[tuple[Arm, Point]]:
        """Returns each trial's arm and, for a grid, its point. Arms take turns."""
        if self.settings.sampler != "grid":
            return [
                (arm, {})
                for arm in itertools.islice(itertools.cycle(self.arms), self.settings.trials)
            ]
        trials: dict[frozenset, tuple[Arm, Point]] = {}
        for arms in (*self.earlier_arms, self.arms):
            columns = [zip(itertools.repeat(arm), arm.grid()) for arm in arms]
            for arm, point in filter(None, itertools.chain(*itertools.zip_longest(*columns))):
                values = {**arm.fixed, **point}.items()
                identity = frozenset((name, dimensions.as_param(v)) for name, v in values)
                trials.setdefault(identity, (arm, point))
        return list(trials.values())

    def resumed(self, recorded: RecordedSpaces) -> "Plan":
        """Returns the plan with a folder's recorded spaces, since declared ranges can change."""
        *earlier, arms = self._restore(recorded)
        return dataclasses.replace(self, arms=arms, earlier_arms=earlier)

    def widened(self, recorded: RecordedSpaces) -> "Plan | None":
        """Returns the plan as an extension of a folder's grid, or `None` if it drops any trial."""
        by_recorded_arm = [self._arm_with(arm["fixed"]) for arm in recorded[-1]]
        if self.settings.sampler != "grid" or None in by_recorded_arm:
            return None
        earlier = self._restore(recorded)
        pairs = zip(by_recorded_arm, earlier[-1], strict=True)
        if not all(arm and arm.covers(old) for arm, old in pairs):
            return None
        arms = [dataclasses.replace(arm, widenings=len(earlier)) for arm in self.arms]
        return dataclasses.replace(self, arms=arms, earlier_arms=earlier)

    def _arm_with(self, fixed: Point) -> Arm | None:
        return next((arm for arm in self.arms if arm.fixed == fixed), None)

    def _restore(self, recorded: RecordedSpaces) -> list[list[Arm]]:
        def restore(record: Mapping[str, Any], widenings: int) -> Arm:
            space = {name: dimensions.parse(name, entry) for name, entry in record["space"].items()}
            arm = typing.cast(Arm, self._arm_with(record["fixed"]))
            return dataclasses.replace(arm, space=space, widenings=widenings)

        return [[restore(arm, count) for arm in arms] for count, arms in enumerate(recorded)]


def make(tables: Mapping[str, Any]) -> Plan:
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
    experiment = settings.Experiment.parse(base)
    if experiment.tensorboard or experiment.checkpoint_every:
        log.warning(
            "Trials write no run folders, so `tensorboard` and `checkpoint_every` only reach "
            "best.toml."
        )
    base.setdefault("data", {}).setdefault("validation_fraction", _VALIDATION_FRACTION)

    rivals, shared = arms_of_sweep.read_rivals(sweep)
    given = [*shared.values(), *(d for rival in rivals for d in rival.space.values())]
    all_lists = bool(given) and all(isinstance(d, Choice) or d.points for d in given)
    sampler = sweep.sampler or ("grid" if all_lists and sweep.trials is None else "tpe")
    arms = arms_of_sweep.make(base, rivals, shared, sampler == "grid")
    trials = _count_trials(arms, sweep, sampler)
    for arm in arms:
        for probe in arm.probes():
            checked, _ = trainer.prepare(settings.Experiment.parse(probe))
            if not checked.data.validation_fraction:
                raise InputError(
                    "Trials are ranked on validation data; set `data.validation_fraction` above 0."
                )
    return Plan(base, dataclasses.replace(sweep, sampler=sampler, trials=trials), arms)


def _count_trials(arms: list[Arm], sweep: Sweep, sampler: str) -> int | None:
    ranges = [(k, d) for arm in arms for k, d in arm.space.items() if isinstance(d, Interval)]
    for name, interval in ranges:
        if (sampler == "grid") != (interval.points is not None):
            fix = "needs `points = N`" if sampler == "grid" else "takes no `points`"
            raise InputError(f"With the {sampler} sampler, the range of `{name}` {fix}.")
    if sampler == "grid":
        sizes = [math.prod(len(d.grid()) for d in arm.space.values()) for arm in arms]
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
    trials = math.ceil((sweep.trials or _TRIALS) / len(arms)) * len(arms)
    if sweep.trials not in (None, trials):
        log.warning(
            "Running %d trials, so that each of %d optimizer choices gets as many.",
            trials,
            len(arms),
        )
    return trials
