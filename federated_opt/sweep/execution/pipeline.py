"""A trial's training in the user's own loop."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from federated_opt.core.errors import InputError, listing
from federated_opt.core.protocol import Optimizer
from federated_opt.experiment import resolve, settings, user_code
from federated_opt.experiment.given import Given
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.execution.trial_runner import SweepError
from federated_opt.sweep.planning import pipelines
from federated_opt.sweep.planning.dimensions import Sweep
from federated_opt.sweep.results.outcomes import Outcome

_END = object()
_ONCE_A_ROUND = "It must yield a dictionary once in each of `trial.rounds` rounds, empty or not."


@dataclasses.dataclass(frozen=True)
class Trial:
    """What a pipeline is given, for one seed of one trial.

    Attributes:
        client_optimizer: Built, and ready for TFF.
        server_optimizer: Likewise.
        rounds: The rounds to train for. The sweep may stop asking for more before that.
        seed: For the initial weights and the cohorts. All trials have the same seeds.
        params: The values of the keys `params.NAME`, by NAME.
    """

    client_optimizer: Optimizer
    server_optimizer: Optimizer
    rounds: int
    seed: int
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A `Training` by a generator function.

    Attributes:
        function: That function, unless `sweep.pipeline` names it.
        metric: The column that ranks trials, unless the first figures are to show it.
    """

    sweep: Sweep
    function: Callable[[Trial], Any] | None
    metric: str | None

    def __call__(
        self, experiment: settings.Experiment, outcome: Outcome
    ) -> Generator[None, None, None]:
        experiment, method = resolve.without_data(experiment, Given())
        if len(outcome.curves) == 1:
            outcome.experiment = pipelines.settings_of(experiment, str(self.sweep.pipeline))
        params = copy.deepcopy(experiment.params or {})
        trial = Trial(method.client, method.server, experiment.rounds, experiment.seed, params)
        curve, tests = outcome.curves[-1], {}
        with self._rounds_of(trial) as rounds:
            for number in range(1, trial.rounds + 1):
                figures = _checked(next(rounds, _END), number, trial.rounds)
                outcome.rounds = outcome.rounds_trained + 1
                tests.update({n: _number(n, v) for n, v in figures.items() if _is_of_the_test(n)})
                if (value := self._value_in(figures, outcome)) is not None:
                    if not math.isfinite(value):
                        outcome.status = "diverged"
                        outcome.reason = f"round {number}, seed {trial.seed}: the metric is {value}"
                        return
                    curve.append([number, value])
                yield
            if next(rounds, _END) is not _END:
                raise SweepError(f"The pipeline went on after its last round. {_ONCE_A_ROUND}")
        if not curve or curve[-1][0] != trial.rounds:
            wanted = self.sweep.metric or "a validation figure"
            raise SweepError(
                f"The pipeline's last round yielded no {wanted}, so the trial has no final score. "
                f"It yielded: {listing(figures) or 'an empty dictionary'}."
            )
        outcome.scores.append(curve[-1][1])
        outcome.tests.append(tests)

    @contextlib.contextmanager
    def _rounds_of(self, trial: Trial) -> Iterator[Iterator[Any]]:
        rounds = (self.function or user_code.load(str(self.sweep.pipeline)))(trial)
        if not isinstance(rounds, Iterator):
            raise SweepError(f"The pipeline returned {rounds!r:.60}. {_ONCE_A_ROUND}")
        try:
            yield rounds
        finally:
            getattr(rounds, "close", lambda: None)()  # A stopped generator runs its own clean-up.

    def _value_in(self, figures: Mapping[str, Any], outcome: Outcome) -> float | None:
        """Returns the figure that ranks trials, and notes its name on first sight."""
        by_column = {column_of(n): value for n, value in figures.items() if not _is_of_the_test(n)}
        outcome.metric = outcome.metric or self.metric
        if outcome.metric is None and by_column:
            usual = [name for name in map(column_of, ("accuracy", "loss")) if name in by_column]
            if not usual and any(isinstance(value, Mapping) for value in by_column.values()):
                raise SweepError(
                    "The pipeline must yield a flat dictionary of numbers, such as "
                    f'{{"loss": 0.3}}. Pick them out of {listing(figures)}.'
                )
            if not usual and len(by_column) > 1:
                raise SweepError(f"Set `sweep.metric` to one of: {listing(figures)}.")
            try:
                outcome.metric = Metric.named([*usual, *by_column][0], self.sweep.direction).name
            except InputError as error:
                raise SweepError(str(error)) from error
        name = outcome.metric
        return _number(name, by_column[name]) if name in by_column else None


def column_of(name: str) -> str:
    """Returns the name under which a sweep shows a pipeline's validation figure."""
    return "validation_" + name.removeprefix("validation_")


def _is_of_the_test(name: str) -> bool:
    return name.startswith("test_")


def _checked(figures: Any, number: int, rounds: int) -> Mapping[str, Any]:
    if figures is _END:
        raise SweepError(
            f"The pipeline ended after {number - 1} of {rounds} rounds. {_ONCE_A_ROUND}"
        )
    if not isinstance(figures, Mapping) or not all(isinstance(name, str) for name in figures):
        raise SweepError(f"The pipeline yielded {figures!r:.60}. {_ONCE_A_ROUND}")
    return figures


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise SweepError(
            f"The pipeline's {name} must be one number, found {value!r:.60}."
        ) from error
