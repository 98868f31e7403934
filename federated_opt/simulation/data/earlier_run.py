"""Gives the weights of an earlier run the inputs and the classes that they were trained on."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from federated_opt.core.errors import InputError, log
from federated_opt.simulation.data.examples import Examples


def encoded_alike(source: Examples, weights: Path) -> Examples:
    """Returns a table with the encoding of the run that `model.weights` names, if it names one."""
    path = (weights.parent if weights.name == "weights.npz" else weights) / "data.json"
    if not path.is_file() and not path.with_name("result.json").is_file():
        return source
    try:
        summary = json.loads(path.read_bytes())
        classes, preprocessing = summary["classes"], summary["preprocessing"]
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged. Restore it from a copy.") from error
    is_a_table = source.table_rows is not None
    if is_a_table and classes and source.classes:
        source = _numbered_alike(source, classes)
    if source.classes and classes and source.classes != classes:
        log.warning("The weights in %s were trained on other classes.", path.parent)
    if is_a_table != ("features" in preprocessing):
        log.warning(
            "Of this data and that of %s, only one is a table that was encoded.", path.parent
        )
    if not is_a_table or "features" not in preprocessing:
        return source
    encoder: Any = source.encode
    return dataclasses.replace(source, encode=encoder.as_recorded(preprocessing, source.labels))


def _numbered_alike(source: Examples, classes: list[str]) -> Examples:
    from federated_opt.simulation.data import cells  # It imports pandas, which is slow.

    index = {cells.category_key(name): number for number, name in enumerate(classes)}
    numbers = [index.get(cells.category_key(name)) for name in source.classes or ()]
    if None in numbers:
        return source
    return dataclasses.replace(
        source, labels=np.array(numbers, np.int32)[source.labels], classes=classes
    )
