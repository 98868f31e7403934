"""Describes the built-in algorithms and aggregators from their declarations."""

import inspect
from typing import Any

from federated_opt.experiment.given import BASES
from federated_opt.optimizers.catalog import keywords


def list_methods() -> dict[str, dict[str, dict[str, Any]]]:
    """Returns, for "algorithm" and "aggregator", each one's class, text, source and keywords."""
    return {
        table: {
            name: {
                "class": declared.__name__,
                "text": inspect.getdoc(declared) or "",
                "source": declared.source,
                "keywords": keywords(declared),
            }
            for name, declared in sorted(base.registry.built_in.items())
        }
        for table, base in BASES.items()
    }
