"""The privacy that a run's weights have cost, with that of the runs that they started from."""

import dataclasses
import zlib
from typing import Any

from federated_opt.aggregators import DP, Sampling, accounting
from federated_opt.core.errors import log
from federated_opt.data.examples import FederatedData
from federated_opt.data.sources import earlier_run
from federated_opt.experiment import experiment_file, settings
from federated_opt.simulation.storage import files

_Run = dict[str, Any]  # A noise multiplier, and the fields of its `Sampling`.


class _NoEpsilonError(Exception):
    """Says what the starting weights are, such that no epsilon covers them."""


class Ledger:
    """Accounts for a run under `dp`.

    Attributes:
        aggregator: The run's aggregator, with a noise multiplier in place of a target epsilon.
    """

    def __init__(
        self, aggregator: DP, experiment: settings.Experiment, data: FederatedData
    ) -> None:
        size, kind = experiment.clients_per_round, experiment.cohort.sampling or "fixed"
        self._sampling = Sampling(data.num_clients, size, experiment.rounds, kind)
        self.aggregator = aggregator.calibrated(self._sampling)
        self._earlier: list[_Run] = []
        self.reason: str | None = None
        if aggregator.delta * data.num_clients >= 1:
            log.warning(
                "`aggregator.delta` is not below 1 over the number of clients, so even "
                "publishing a random client's data would meet it. Lower it."
            )
        try:
            self._earlier = _earlier_runs(experiment.model, data, kind)
        except _NoEpsilonError as error:
            self.reason = f"it starts from `model.weights`, {error}"

    def after(self, rounds: int) -> dict[str, Any]:
        """Returns what the weights have cost after this many rounds."""
        sampling = dataclasses.replace(self._sampling, rounds=rounds)
        spent = self.aggregator.privacy(sampling)
        if self.reason is not None:
            return {**spent, "epsilon": None, "reason": self.reason}
        if not self._earlier:
            return spent
        runs = (*map(_for_accounting, self._earlier), (spent["noise_multiplier"], sampling))
        epsilon = accounting.epsilon_of_runs(runs, spent["delta"])
        return {**spent, "epsilon": epsilon, "earlier": self._earlier}


def fresh_seed(experiment: settings.Experiment, hash_of_start: str) -> int:
    """Returns the seed of a private run's cohorts and noise.

    Runs compose only if their draws are independent, so each start gets a seed of its own.
    """
    return zlib.crc32(hash_of_start.encode(), experiment.seed) % 2**31


def _earlier_runs(model: settings.Model, data: FederatedData, kind: str) -> list[_Run]:
    """Returns the private runs that made the starting weights, from the first."""
    if model.weights is None:
        return []
    if model.origin == "unchecked":
        raise _NoEpsilonError('with origin = "unchecked", which may repeat an earlier run\'s noise')
    folder, own = earlier_run.folder_of(model.weights), data.row_keys()
    if folder is None or data.earlier is None or not own.shares_most_rows(data.earlier):
        if model.origin == "public":
            return []
        raise _NoEpsilonError(
            "which may have been trained on these clients. If they never saw any of their data, "
            'set model.origin = "public"'
        )
    result = files.read_json(folder / "result.json", ["rounds"])
    if (spent := result.get("privacy")) is None:
        raise _NoEpsilonError("which were trained on these clients without privacy")
    recorded = experiment_file.load(folder / "experiment.toml")
    was_checked = result.get("format_version", 1) >= 3 or "weights" not in recorded["model"]
    if "reason" in spent or not was_checked:
        raise _NoEpsilonError("whose own start no epsilon covers")
    if not own.has_same_clients(data.earlier):
        raise _NoEpsilonError("whose run had other clients, as from another `seed` or [data]")
    if spent["sampling"] != kind:
        raise _NoEpsilonError(
            f'whose run had cohort.sampling = "{spent["sampling"]}"; use the same'
        )
    sampling = Sampling(data.num_clients, recorded["clients_per_round"], result["rounds"], kind)
    last = {"noise_multiplier": spent["noise_multiplier"], **dataclasses.asdict(sampling)}
    return [*spent.get("earlier", []), last]


def _for_accounting(run: _Run) -> tuple[float, Sampling]:
    fields = dict(run)
    return fields.pop("noise_multiplier"), Sampling(**fields)
