"""Lets a sweep from before format 4 go on with `fedexp` among its server optimizers.

Its space and its points keep their spelling, so its trials keep their numbers and their columns.
`older_methods.in_file` rewrites the experiment of each trial.
"""

from typing import Any

from federated_opt.core.hparams import Value, hparam
from federated_opt.core.rule import Rule


class _FedExPKeywords(Rule):
    """The keywords and the ranges that it had. It is never built."""

    name = "fedexp"

    learning_rate: Value = hparam(1.0)
    epsilon: Value = hparam(1e-3, server=(1e-4, 1.0))


def find(table: str, name: Any) -> type[Rule] | None:
    """Returns the declarations of a rule that an earlier release had in this table."""
    return _FedExPKeywords if (table, name) == ("server", "fedexp") else None
