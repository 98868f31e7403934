"""Hands out trials and records their outcomes, through Optuna's ask and tell."""

import collections
import dataclasses
from collections.abc import Callable
from pathlib import Path

import optuna
from optuna.trial import TrialState

from federated_opt.simulation.experiment import seeds
from federated_opt.sweep.execution.trial_runner import Observation
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results.outcomes import Metric, Outcome
from federated_opt.sweep.storage import journal

# Optuna ignores a failed trial but steers away from a pruned one, as it should from divergence.
_STATES = {"completed": TrialState.COMPLETE, "failed": TrialState.FAIL}
_RANDOM_TRIALS_PER_CANDIDATE = 4  # Before TPE starts to model.


class Search:
    """The `TrialQueue` of a study in a locked folder. Trials that a crash left open come first."""

    def __init__(self, plan: Plan, folder: Path, metric: Metric) -> None:
        journal.drop_torn_line(folder)
        self._plan, self._schedule = plan, plan.schedule()
        self.seeds, self.total = plan.settings.seeds, len(self._schedule)
        self._storage = journal.open_storage(folder)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=journal.STUDY,
            direction="maximize" if metric.higher_is_better else "minimize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=max(3, len(plan.candidates))),
            load_if_exists=True,
        )
        self._interrupted: collections.deque[int] = collections.deque()
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if journal.OUTCOME in trial.user_attrs:
                self._tell(Outcome(**trial.user_attrs[journal.OUTCOME]))
            else:
                self._interrupted.extend([trial.number] if trial.number < self.total else [])
        self._running: dict[str, optuna.Trial] = {}
        self.finished = journal.outcomes_in(self._study)
        self.on_finish: Callable[[], object] = lambda: None

    @property
    def remaining(self) -> int:
        return max(0, self.total - len(self.finished))

    def ask(self) -> Outcome | None:
        if self._interrupted:
            number = self._interrupted.popleft()
            study_id = self._storage.get_study_id_from_name(journal.STUDY)
            self._study.sampler = self._sampler(number)
            trial = optuna.Trial(
                self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
            )
        else:
            known = self._study.get_trials(deepcopy=False)
            number = sum(trial.state != TrialState.WAITING for trial in known)
            if number >= self.total:
                return None
            if number == len(known):
                candidate, point = self._schedule[number]
                self._study.enqueue_trial(
                    {self._param(number, k): dimensions.as_param(v) for k, v in point.items()}
                )
            self._study.sampler = self._sampler(number)
            trial = self._study.ask()
        candidate, point = self._schedule[number]
        space = {k: dimensions.Choice(d.grid()) if point else d for k, d in candidate.space.items()}
        point = {name: d.suggest(trial, self._param(number, name)) for name, d in space.items()}
        self._running[str(number)] = trial
        return Outcome(str(number), {**candidate.fixed, **point}, candidate.tables(point))

    def should_prune(self, name: str, observation: Observation) -> bool:
        if not self._plan.settings.prune:
            return False
        trial = self._running[name]
        if (
            observation.round
            not in self._study.get_trials(deepcopy=False)[trial.number].intermediate_values
        ):
            trial.report(observation.value, observation.round)
            return trial.should_prune()
        return False  # A repeated trial got past this point before.

    def finish(self, outcome: Outcome) -> None:
        self._running.pop(outcome.name).set_user_attr(journal.OUTCOME, dataclasses.asdict(outcome))
        self._tell(outcome)
        self.finished = sorted([*self.finished, outcome], key=lambda done: int(done.name))
        self.on_finish()

    def _tell(self, outcome: Outcome) -> None:
        score = outcome.averaged(self._plan.settings.score_window).score
        self._study.tell(int(outcome.name), score, _STATES.get(outcome.status, TrialState.PRUNED))

    def _param(self, number: int, key: str) -> str:
        """Each candidate has its own parameters: a good rate for one says little about another.

        A widened grid has new ones too, because Optuna lets no parameter's choices change.
        """
        candidate = self._schedule[number][0]
        return "/".join([*candidate.names, key]) + (
            f"#{candidate.widenings}" if candidate.widenings else ""
        )

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        # Seeded by the trial's number, so that a resumed sweep draws what an undisturbed one would.
        rng = seeds.generator(int(self._plan.base.get("seed", 0)), seeds.Stream.SEARCH, number)
        seed = int(rng.integers(2**31))
        if self._plan.settings.sampler != "tpe":
            return optuna.samplers.RandomSampler(seed)
        startup = max(8, _RANDOM_TRIALS_PER_CANDIDATE * len(self._plan.candidates))
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup, multivariate=False)
