"""Turns an experiment with a `[sweep]` table into what will be searched, and checks it."""

import copy
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from federated_opt.core.errors import InputError, check_names
from federated_opt.core.rule import Rule
from federated_opt.simulation import experiment_file, roles, settings, training
from federated_opt.simulation.data.examples import log
from federated_opt.sweep import dimensions
from federated_opt.sweep.dimensions import Choice, Dimension, Interval, Sweep

_TRIALS = 20
_VALIDATION_FRACTION = 0.2
_GRID_POINTS = 5  # For a declared range.
_WHOLE_NUMBERS = {
    "seed",
    "rounds",
    "clients_per_round",
    "eval_every",
    "clients",
    "shards_per_client",
    "test_seed",
    "sequence_length",
    "batch_size",
    "epochs",
    "cycle_length",
    "sync_period",
    "warmup_steps",
    "decay_steps",
    "ns_steps",
}

Point = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Arm:
    """One pair of client and server optimizer, with the keys that apply to it.

    Attributes:
        base: The experiment's tables, without the keywords that these optimizers lack.
        fixed: The swept optimizer names.
        space: The other swept keys.
    """

    base: dict[str, Any]
    fixed: Point
    space: dict[str, Dimension]

    def tables(self, point: Point) -> dict[str, Any]:
        """Returns the experiment at a point."""
        tables = copy.deepcopy(self.base)
        # Outer keys first, so that a swept schedule cannot overwrite a swept part of it.
        for name in sorted(point, key=lambda name: name.count(".")):
            experiment_file.set_key(tables, name, point[name])
        return tables

    def grid(self) -> Iterator[Point]:
        """Yields every combination."""
        for values in itertools.product(*(dimension.grid() for dimension in self.space.values())):
            yield dict(zip(self.space, values, strict=True))

    def probes(self) -> Iterator[dict[str, Any]]:
        """Yields experiments that together use every listed value and the ends of every range."""
        first = {name: dimension.extremes()[0] for name, dimension in self.space.items()}
        yield self.tables(first)
        for name, dimension in self.space.items():
            for value in dimension.extremes()[1:]:
                yield self.tables({**first, name: value})


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a sweep searches. `settings` has its sampler and its number of trials filled in."""

    base: dict[str, Any]
    settings: Sweep
    arms: list[Arm]

    @property
    def keys(self) -> list[str]:
        """The swept keys, in the order of the table's columns."""
        return list(dict.fromkeys(name for arm in self.arms for name in (*arm.fixed, *arm.space)))

    def schedule(self) -> list[tuple[Arm, Point]]:
        """Returns each trial's arm and, for a grid, its point. Arms take turns."""
        if self.settings.sampler != "grid":
            return [
                (arm, {})
                for arm in itertools.islice(itertools.cycle(self.arms), self.settings.trials)
            ]
        columns = [zip(itertools.repeat(arm), arm.grid()) for arm in self.arms]
        return [trial for row in itertools.zip_longest(*columns) for trial in row if trial]

    def with_spaces(self, stored: list[Mapping[str, Any]]) -> "Plan":
        """Returns the plan with a folder's recorded spaces, since declared ranges can change."""
        spaces = [
            {name: dimensions.parse(name, entry) for name, entry in s.items()} for s in stored
        ]
        arms = [
            dataclasses.replace(arm, space=space)
            for arm, space in zip(self.arms, spaces, strict=True)
        ]
        return dataclasses.replace(self, arms=arms)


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

    given = {
        name: dimensions.parse(name, entry, name.rpartition(".")[2] in _WHOLE_NUMBERS)
        for name, entry in dimensions.entries(sweep.space)
    }
    named = {
        role: given.pop(f"{role}.optimizer") for role in roles.ROLES if f"{role}.optimizer" in given
    }
    if any(isinstance(names, Interval) for names in named.values()):
        raise InputError("Optimizers are swept as a list of names.")
    all_lists = bool(given) and all(isinstance(d, Choice) or d.points for d in given.values())
    sampler = sweep.sampler or ("grid" if all_lists and sweep.trials is None else "tpe")
    rules = {
        role: [
            (name, roles.find_rule(name, role))
            for name in (
                named[role].extremes()
                if role in named
                else [getattr(experiment, role).config["optimizer"]]
            )
        ]
        for role in roles.ROLES
    }
    for role, candidates in rules.items():
        valid = dict.fromkeys(k for _, rule in candidates for k in roles.keywords(rule, role))
        swept = [name.split(".")[1] for name in given if name.startswith(f"{role}.")]
        check_names(f"{role} keyword", [*base.get(role, {}), *swept], valid)

    arms = [
        _arm(base, given, dict(zip(roles.ROLES, pair, strict=True)), list(named), sampler)
        for pair in itertools.product(*rules.values())
    ]
    trials = _count_trials(arms, sweep, sampler)
    for arm in arms:
        for probe in arm.probes():
            checked, _ = training.prepare(settings.Experiment.parse(probe))
            if not checked.data.validation_fraction:
                raise InputError(
                    "Trials are ranked on validation data; set `data.validation_fraction` above 0."
                )
    return Plan(base, dataclasses.replace(sweep, sampler=sampler, trials=trials), arms)


def _arm(
    base: dict[str, Any],
    given: Mapping[str, Dimension],
    pair: Mapping[str, tuple[str, type[Rule]]],
    named: list[str],
    sampler: str,
) -> Arm:
    base, space = copy.deepcopy(base), dict(given)
    for role, (name, rule) in pair.items():
        valid = roles.keywords(rule, role)
        if "weight_decay" not in valid:
            valid.remove("weight_decay_mask")
        table = {k: v for k, v in base.get(role, {}).items() if k in valid or role not in named}
        base[role] = {**table, "optimizer": name}
        space = {
            k: d
            for k, d in space.items()
            if not k.startswith(f"{role}.") or k.split(".")[1] in valid
        }
        if not given:
            space.update(
                _declared(rule, role, base[role], role in named or not named, sampler == "grid")
            )
    return Arm(base, {f"{role}.optimizer": pair[role][0] for role in named}, space)


def _declared(
    rule: type[Rule], role: str, table: Mapping[str, Any], is_compared: bool, is_grid: bool
) -> dict[str, Dimension]:
    """Returns the declared ranges of the keys that the user left open.

    A sampler searches the rate of an optimizer under comparison even if it is set, because no one
    rate suits them all. A grid searches open rates only.
    """
    space: dict[str, Dimension] = {}
    for name, declared in rule.declarations().items():
        is_rate = name == "learning_rate"
        is_open = name not in table or (is_rate and is_compared and not is_grid)
        if role in declared.search and is_open and (is_rate or not is_grid):
            if name in table:
                log.warning("`%s.%s` is searched over each optimizer's own range.", role, name)
            low, high = declared.search[role]
            is_log = low > 0 and math.isinf(declared.valid.high)
            part = (
                ".value" if isinstance(table.get(name), Mapping) and "value" in table[name] else ""
            )
            space[f"{role}.{name}{part}"] = Interval(
                low, high, is_log, declared.valid.integer, _GRID_POINTS if is_grid else None
            )
    return space


def _count_trials(arms: list[Arm], sweep: Sweep, sampler: str) -> int | None:
    ranges = {k: d for arm in arms for k, d in arm.space.items() if isinstance(d, Interval)}
    for name, interval in ranges.items():
        if (sampler == "grid") != (interval.points is not None):
            fix = "needs `points = N`" if sampler == "grid" else "takes no `points`"
            raise InputError(f"With the {sampler} sampler, the range of `{name}` {fix}.")
    if sampler == "grid":
        size = sum(math.prod(len(d.grid()) for d in arm.space.values()) for arm in arms)
        if size > dimensions.MAX_TRIALS:
            raise InputError(
                f"The grid has {size:,} trials, and the limit is {dimensions.MAX_TRIALS:,}. List "
                'fewer values, or set sweep.sampler = "tpe".'
            )
        if sweep.trials is not None:
            log.warning("`sweep.trials` is not used: the grid has %d trials.", size)
        return None
    trials = math.ceil((sweep.trials or _TRIALS) / len(arms)) * len(arms)
    if sweep.trials not in (None, trials):
        log.warning(
            "Running %d trials, so that each of %d optimizer choices gets as many.",
            trials,
            len(arms),
        )
    return trials
