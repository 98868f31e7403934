"""Where the clients of a round run. No engine knows a particular algorithm."""

from federated_opt.core import protocol
from federated_opt.core.errors import InputError
from federated_opt.engines import isolation
from federated_opt.engines.base import Engine, Host
from federated_opt.engines.local import LocalEngine
from federated_opt.experiment import settings
from federated_opt.rounds.definition import Round, Start
from federated_opt.tasks.task_pool import TaskPool


def check(experiment: settings.Experiment) -> None:
    """Says what the experiment's engine needs, if that is missing."""
    if experiment.engine == "tff":
        protocol.require_tff("The tff engine")
        if experiment.batched:
            raise InputError("Only the local engine batches clients; remove `batched`.")
        isolation.check()


def can_run_tff() -> bool:
    """Returns whether the `tff` engine is installed, and may start its worker here."""
    return protocol.HAS_TFF and isolation.may_launch()


def build(
    experiment: settings.Experiment,
    definition: Round,
    start: Start,
    tasks: TaskPool,
    host: Host,
    cohorts_a_call: float,
) -> Engine:
    """Returns the engine that an experiment names."""
    if experiment.engine == "local":
        return LocalEngine(definition, start, tasks, host, experiment.batched, cohorts_a_call)
    from federated_opt.engines.tff import TffEngine  # It imports TFF.

    return TffEngine(definition, start, tasks, host)
