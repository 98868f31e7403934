"""The rivals of a sweep, each with the space that it searches."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from federated_opt.core.errors import InputError, check_names
from federated_opt.core.rule import Rule
from federated_opt.simulation import builders
from federated_opt.simulation.data.examples import log
from federated_opt.simulation.experiment import experiment_file
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.dimensions import Dimension, Interval, Sweep
from federated_opt.sweep.results.outcomes import CANDIDATE

_GRID_POINTS = 5  # For a declared range.
_OPTIMIZER_KEYS = tuple(f"{role}.optimizer" for role in builders.ROLES)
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
    """A candidate, or a pair of client and server optimizer, with the keys that apply to it.

    Attributes:
        base: The experiment's tables, without the keywords that these optimizers lack.
        fixed: The swept optimizer names, or a candidate's name and the values that it sets.
        space: The other swept keys.
        widenings: How often the sweep's grid had been widened when it had this space.
    """

    base: dict[str, Any]
    fixed: Point
    space: dict[str, Dimension]
    widenings: int = 0

    @property
    def names(self) -> list[str]:
        """What tells this arm from the others."""
        return [self.fixed[CANDIDATE]] if CANDIDATE in self.fixed else list(self.fixed.values())

    def tables(self, point: Point) -> dict[str, Any]:
        """Returns the experiment at a point."""
        return _with_values(self.base, point)

    def grid(self) -> Iterator[Point]:
        """Yields every combination."""
        for values in itertools.product(*(dimension.grid() for dimension in self.space.values())):
            yield dict(zip(self.space, values, strict=True))

    def covers(self, other: "Arm") -> bool:
        """Returns whether this grid has every trial of the other."""
        return self.space.keys() == other.space.keys() and all(
            value in self.space[name].grid()
            for name, dimension in other.space.items()
            for value in dimension.grid()
        )

    def to_plain(self) -> dict[str, Any]:
        """Returns what a sweep folder records."""
        return {"fixed": self.fixed, "space": {k: d.to_plain() for k, d in self.space.items()}}

    def probes(self) -> Iterator[dict[str, Any]]:
        """Yields experiments that together use every listed value and the ends of every range."""
        first = {name: dimension.extremes()[0] for name, dimension in self.space.items()}
        yield self.tables(first)
        for name, dimension in self.space.items():
            for value in dimension.extremes()[1:]:
                yield self.tables({**first, name: value})


class Rival(NamedTuple):
    """What the user wrote for one arm: its name if it is a candidate, its values and its ranges."""

    name: str | None
    values: Point
    space: dict[str, Dimension]


def read_rivals(sweep: Sweep) -> tuple[list[Rival], dict[str, Dimension]]:
    """Returns the rivals, and the space that they share."""
    shared = {name: _parse(name, entry) for name, entry in dimensions.entries(sweep.space)}
    named = {key: shared.pop(key) for key in _OPTIMIZER_KEYS if key in shared}
    if any(isinstance(names, Interval) for names in named.values()):
        raise InputError("Optimizers are swept as a list of names.")
    if sweep.candidates is None:
        pairs = itertools.product(*(names.extremes() for names in named.values()))
        return [Rival(None, dict(zip(named, pair, strict=True)), {}) for pair in pairs], shared
    if not sweep.candidates:
        raise InputError("`sweep.candidates` is empty: add a [sweep.candidates.NAME] table.")
    rivals = [_read_candidate(name, table) for name, table in sweep.candidates.items()]
    if named or any(key in rival.space for rival in rivals for key in _OPTIMIZER_KEYS):
        raise InputError(
            "With `sweep.candidates`, optimizers cannot be listed: give each its own candidate."
        )
    return rivals, shared


def make(
    base: dict[str, Any], rivals: list[Rival], shared: Mapping[str, Dimension], is_grid: bool
) -> list[Arm]:
    """Returns an arm per rival. A shared keyword applies to the optimizers that have it."""
    for role in builders.ROLES:
        valid = [k for r in rivals for k in builders.keywords(_rule(base, r, role), role)]
        given = [*base.get(role, {}), *_keywords_in(shared, role)]
        check_names(f"{role} keyword", given, dict.fromkeys(valid))
    for key in shared:
        if all(key in rival.values or key in rival.space for rival in rivals):
            log.warning("`%s` in `sweep.space` is not used: every candidate sets its own.", key)
    compared = [r for r in builders.ROLES if any(f"{r}.optimizer" in x.values for x in rivals)]
    return [_arm(base, rival, shared, compared, is_grid) for rival in rivals]


def _parse(name: str, entry: Any) -> Dimension:
    return dimensions.parse(name, entry, name.rpartition(".")[2] in _WHOLE_NUMBERS)


def _read_candidate(name: Any, table: Any) -> Rival:
    if not (isinstance(name, str) and name.strip() and isinstance(table, Mapping)):
        raise InputError(
            f"The candidate {name!r} needs a name and a table: write [sweep.candidates.NAME] and "
            "its keys below it."
        )
    entries = dict(dimensions.entries(table))
    space = {k: _parse(k, v) for k, v in entries.items() if isinstance(v, list | Mapping)}
    return Rival(name, {k: v for k, v in entries.items() if k not in space}, space)


def _with_values(base: dict[str, Any], values: Point) -> dict[str, Any]:
    tables = copy.deepcopy(base)
    # Outer keys first, so that a swept schedule cannot overwrite a swept part of it.
    for name in sorted(values, key=lambda name: name.count(".")):
        experiment_file.set_key(tables, name, values[name])
    return tables


def _keywords_in(dotted_keys: Mapping[str, Any], role: str) -> list[str]:
    return [key.split(".")[1] for key in dotted_keys if key.startswith(f"{role}.")]


def _optimizer(base: dict[str, Any], rival: Rival, role: str) -> Any:
    return rival.values.get(f"{role}.optimizer", base.get(role, {}).get("optimizer", "sgdm"))


def _rule(base: dict[str, Any], rival: Rival, role: str) -> type[Rule]:
    return builders.find_rule(_optimizer(base, rival, role), role)


def _arm(
    base: dict[str, Any],
    rival: Rival,
    shared: Mapping[str, Dimension],
    compared: list[str],
    is_grid: bool,
) -> Arm:
    base = dict(base)
    space = {key: dimension for key, dimension in shared.items() if key not in rival.values}
    for role in builders.ROLES:
        valid = builders.keywords(_rule(base, rival, role), role)
        own = _keywords_in({**rival.values, **rival.space}, role)
        check_names(f"{role} keyword for the candidate {rival.name}", own, valid)
        if "weight_decay" not in valid:
            valid.remove("weight_decay_mask")
        table = {k: v for k, v in base.get(role, {}).items() if k in valid or role not in compared}
        base[role] = {**table, "optimizer": _optimizer(base, rival, role)}
        space = {
            key: dimension
            for key, dimension in space.items()
            if not key.startswith(f"{role}.") or key.split(".")[1] in valid
        }
    base = _with_values(base, rival.values)
    space.update(rival.space)
    if not shared and not rival.space:
        for role in builders.ROLES:
            has_own_rate = "learning_rate" in _keywords_in(rival.values, role)
            is_compared = (role in compared or not compared) and not has_own_rate
            rule = _rule(base, rival, role)
            space.update(_declared(rule, role, base[role], is_compared, is_grid))
    name = {} if rival.name is None else {CANDIDATE: rival.name}
    return Arm(base, {**name, **rival.values}, space)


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
