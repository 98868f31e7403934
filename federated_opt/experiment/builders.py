"""Builds the optimizers, the algorithm and the aggregator that an experiment describes."""

import dataclasses
from typing import Any, NamedTuple

from federated_opt.aggregators import Aggregator, Mean
from federated_opt.algorithms import Algorithm, FedAvg, Setup
from federated_opt.algorithms.base import check_combination
from federated_opt.core import config as configs
from federated_opt.core.errors import InputError, check_names, errors_in, log
from federated_opt.core.protocol import Optimizer
from federated_opt.core.round_part import RoundPart
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.experiment import lookup, optimizer_tables, schedule_lengths, settings
from federated_opt.experiment.given import Given

Config = dict[str, Any]


class Method(NamedTuple):
    """What an experiment trains with. Each field is called after its table."""

    client: Optimizer
    server: Optimizer
    algorithm: Algorithm
    aggregator: Aggregator


def build(experiment: settings.Experiment, given: Given) -> tuple[settings.Experiment, Method]:
    """Returns the experiment with every keyword filled in, and what it describes."""
    experiment, method = _build_tables(experiment, given)
    if method.algorithm.baseline is not None:
        experiment, method = _without_a_server(experiment, method.algorithm.name, given)
    client = experiment.client
    if client.schedule_by == "round" and not isinstance(method.client, RuleOptimizer):
        raise InputError('client.schedule_by = "round" needs an optimizer of federated_opt.')
    method = method._replace(algorithm=_algorithm_of(method))
    counts_steps = client.schedule_by == "step"
    setup = Setup(method.client, method.server, method.aggregator, client.keep_state, counts_steps)
    check_combination(method.algorithm, setup)
    if method.aggregator.is_private and experiment.cohort.sampling is None:
        cohort = dataclasses.replace(experiment.cohort, sampling="poisson")
        experiment = dataclasses.replace(experiment, cohort=cohort)
    return experiment, method


def _build_tables(
    experiment: settings.Experiment, given: Given
) -> tuple[settings.Experiment, Method]:
    built: dict[str, Any] = {}
    for name in settings.NAMING_TABLES:
        make = optimizer_tables.build if name in settings.ROLES else _round_part
        built[name], config = make(experiment, name, given)
        table = dataclasses.replace(getattr(experiment, name), config=config)
        experiment = dataclasses.replace(experiment, **{name: table})  # type: ignore[arg-type]
    return experiment, Method(**built)


def _without_a_server(
    experiment: settings.Experiment, baseline: str, given: Given
) -> tuple[settings.Experiment, Method]:
    """Sets aside what a baseline has no use for, so one file serves it and what it is held to."""
    defaults = {name: getattr(settings.Experiment(), name) for name in settings.FEDERATION_TABLES}
    client = dataclasses.replace(experiment.client, keep_state=True)
    bare, method = _build_tables(
        dataclasses.replace(experiment, client=client, **defaults),
        dataclasses.replace(given, server=None, aggregator=None),
    )
    for name in defaults:
        if getattr(experiment, name) != getattr(bare, name):
            log.warning("[%s] is not used: the baseline %s has no server.", name, baseline)
    return bare, method


def _round_part(
    experiment: settings.Experiment, name: str, given: Given
) -> tuple[RoundPart, Config]:
    table = getattr(experiment, name)
    declared = lookup.find(name, table.name, given)
    keywords = {key: value for key, value in table.config.items() if key != table.name_key}
    keywords = schedule_lengths.filled_in(keywords, experiment.rounds, name)
    if name == "aggregator":
        keywords = _with_algorithms_weighting(keywords, experiment, given)
    if keywords and not dataclasses.fields(declared):
        raise InputError(f"{declared.name} has no keywords; remove `{name}.{min(keywords)}`.")
    check_names(f"{name} keyword for {declared.name}", keywords, lookup.keywords(name, declared))
    with errors_in(name):
        if (part := getattr(given, name)) is None:
            part = configs.construct(declared, declared.name, keywords)
        else:
            changes = {key: configs.revive(key, value) for key, value in keywords.items()}
            part = dataclasses.replace(part, **changes)
        part.check()
    values = {**keywords, **configs.split_fields(part)[0]}
    if declared in (FedAvg, Mean) and part == declared():
        values = {}
    recorded = (
        table.name if getattr(given, name) else lookup.recorded_name(name, table.name, declared)
    )
    return part, {table.name_key: recorded, **values}


def _with_algorithms_weighting(
    keywords: Config, experiment: settings.Experiment, given: Given
) -> Config:
    algorithm = lookup.find("algorithm", experiment.algorithm.name, given)
    if algorithm.weighting is None:
        return keywords
    if str(keywords.get("weighting", algorithm.weighting)).lower() != algorithm.weighting:
        raise InputError(
            f'{algorithm.name} is defined with the weighting "{algorithm.weighting}"; remove '
            "`aggregator.weighting`."
        )
    return {**keywords, "weighting": algorithm.weighting}


def _algorithm_of(method: Method) -> Algorithm:
    """Returns the algorithm that runs, which may have been named as the server's optimizer."""
    rule = method.server.rule if isinstance(method.server, RuleOptimizer) else None
    for server_rule, algorithm in lookup.algorithms_by_server_rule().items():
        if type(rule) is server_rule:
            if type(method.algorithm) is not FedAvg:
                raise InputError(
                    f"The server optimizer {server_rule.name} is an algorithm of its own, so it "
                    f"cannot be combined with {method.algorithm.name}; remove one of them."
                )
            return algorithm(
                **{f.name: getattr(rule, f.name) for f in dataclasses.fields(algorithm)}
            )
    return method.algorithm
