"""The keys of an experiment, with their defaults and checks. Loads no TensorFlow."""

import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from federated_opt.core.errors import InputError, check_names

MAX_CLIENTS = 1_000_000

_T = TypeVar("_T", bound="Table")
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    list: "a list",
    dict: "a table",
}


def key(
    default: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    choices: tuple[str, ...] = (),
) -> Any:
    """Declares a key with its default, and its closed range or its choices."""
    return dataclasses.field(default=default, metadata={"range": (low, high), "choices": choices})


@dataclasses.dataclass(frozen=True)
class Table:
    """One table of an experiment file. A key that is `None` was not given."""

    prefix: ClassVar[str] = ""

    @classmethod
    def parse(cls: type[_T], table: Mapping[str, Any]) -> _T:
        """Checks names, types and ranges."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        check_names("key", [cls.prefix + str(k) for k in table], [cls.prefix + k for k in fields])
        return cls(**{k: _check(cls.prefix + k, v, fields[k]) for k, v in table.items()})

    def to_dict(self) -> dict[str, Any]:
        """Returns the table that `parse` reads, without the keys that are `None`."""
        items = ((f.name, getattr(self, f.name)) for f in dataclasses.fields(self))
        return {k: v.to_dict() if isinstance(v, Table) else v for k, v in items if v is not None}


def _check(name: str, value: Any, field: dataclasses.Field) -> Any:
    kind = typing.get_args(field.type)[0] if field.default is None else field.type
    if value is None and field.default is None:
        return None
    if isinstance(kind, type) and issubclass(kind, Table):
        if not isinstance(value, Mapping):
            raise InputError(f"`{name}` is a table: write [{name}] and its keys below it.")
        return kind.parse(value)
    value = _convert(value, kind, is_column=field.name in ("label", "client"))
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise InputError(f"`{name}` must be {_KINDS[kind]}, found {value!r}.")
    if choices := field.metadata.get("choices"):
        value = value.strip().lower()
        check_names(f"`{name}`", [value], choices)
    low, high = field.metadata.get("range", (-math.inf, math.inf))
    if kind in (int, float) and not low <= value <= high:
        raise InputError(f"`{name}` must be from {low:,} to {high:,}, found {value}.")
    return value


def _convert(value: Any, kind: type, is_column: bool) -> Any:
    """Accepts the spellings of a value that have only one meaning."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if kind is float:
            return float(value)
        if kind is int and float(value).is_integer():
            return int(value)  # type: ignore[call-overload]
        if is_column:
            return str(value)
    if kind is list and isinstance(value, str | tuple):
        return [value] if isinstance(value, str) else list(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclasses.dataclass(frozen=True)
class Data(Table):
    """The `[data]` table. Which keys apply depends on the source, so most default to `None`."""

    prefix = "data."

    source: str = "digits"
    path: str | None = None
    task: str | None = key(None, choices=("classification", "regression"))
    partition: str | None = key(None, choices=("iid", "dirichlet", "shards"))
    clients: int | None = key(None, 1, MAX_CLIENTS)
    alpha: float | None = key(None, 1e-6, 1e9)
    capped: bool | None = None
    shards_per_client: int | None = key(None, 1, 10_000)
    test_fraction: float | None = key(None, 0, 0.99)
    validation_fraction: float | None = key(None, 0, 0.99)
    holdout: str | None = key(None, choices=("rows", "clients"))
    test_seed: int | None = key(None, 0, 2**31 - 1)
    label: str | None = None
    client: str | None = None
    drop: list | None = None
    categorical: list | None = None
    missing: list | None = None
    threshold: float | None = key(None)
    decimal: str | None = key(None, choices=(".", ","))
    encoding: str | None = None
    sequence_length: int | None = key(None, 1, 10_000)


@dataclasses.dataclass(frozen=True)
class Model(Table):
    """The `[model]` table."""

    prefix = "model."

    name: str = "mlp"
    units: int | None = key(None, 1, 4096)


@dataclasses.dataclass(frozen=True)
class Role(Table):
    """A table in which every key that is not declared belongs to the optimizer."""

    config: dict = dataclasses.field(default_factory=lambda: {"optimizer": "sgdm"})

    @classmethod
    def own_keys(cls) -> list[str]:
        """Returns the keys that are not the optimizer's."""
        return [field.name for field in dataclasses.fields(cls) if field.name != "config"]

    @classmethod
    def parse(cls: type[_T], table: Mapping[str, Any]) -> _T:
        own = {k: v for k, v in table.items() if k in typing.cast(Role, cls).own_keys()}
        config = {"optimizer": "sgdm", **{k: v for k, v in table.items() if k not in own}}
        return super().parse({**own, "config": config})  # type: ignore[misc]

    def to_dict(self) -> dict[str, Any]:
        table = super().to_dict()
        return {**table.pop("config"), **table}


@dataclasses.dataclass(frozen=True)
class Client(Role):
    """The `[client]` table."""

    prefix = "client."

    batch_size: int = key(20, 1, 10**9)
    epochs: int = key(1, 1, 10_000)
    shuffle: bool = True
    keep_state: bool = False
    schedule_by: str = key("step", choices=("step", "round"))


@dataclasses.dataclass(frozen=True)
class Server(Role):
    """The `[server]` table."""

    prefix = "server."


@dataclasses.dataclass(frozen=True)
class Experiment(Table):
    """Every setting of one run."""

    seed: int = key(0, 0, 2**31 - 1)
    rounds: int = key(50, 1, 10_000_000)
    clients_per_round: int = key(10, 1, 10**9)
    eval_every: int = key(10, 1, 10**9)
    engine: str = key("local", choices=("local", "tff"))
    divergence_factor: float = key(100.0, 1)
    threads: int | None = key(None, 1, 1024)
    checkpoint_every: int | None = key(None, 1, 10**9)
    tensorboard: bool = False
    data: Data = dataclasses.field(default_factory=Data)
    model: Model = dataclasses.field(default_factory=Model)
    client: Client = dataclasses.field(default_factory=Client)
    server: Server = dataclasses.field(default_factory=Server)


# Keys that may change when a folder is resumed: the weights of no round depend on them. The data
# is compared by content, so it may move.
FREE_KEYS = ("rounds", "threads", "checkpoint_every", "tensorboard", "data.path")
