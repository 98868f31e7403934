"""The winners' runs on fresh seeds, as a sweep folder keeps them."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

from federated_opt.core.errors import InputError
from federated_opt.simulation.storage import files
from federated_opt.sweep.results.outcomes import Outcome

FILE = "confirmation.json"


def read(folder: Path, seeds: int | None) -> dict[str, Outcome]:
    """Returns the repeats that the folder holds for this number of seeds, by their trial's name."""
    path = folder / FILE
    stored = files.read_json(path) if seeds and path.exists() else {"seeds": 0}
    try:
        fields = stored["repeats"] if stored["seeds"] == seeds else []
        return {repeat["name"]: Outcome(**repeat) for repeat in fields}
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it, and repeat the sweep.") from error


def write(folder: Path, seeds: int, repeats: Iterable[Outcome]) -> None:
    """Replaces the folder's repeats."""
    fields = [dataclasses.asdict(repeat) for repeat in repeats]
    files.write_text(folder / FILE, json.dumps({"seeds": seeds, "repeats": fields}) + "\n")
