"""Trials and seeds that `patience` ends early, so that their curves differ in length."""

import numpy as np
import pytest

import federated_opt as fo
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.execution import stopping
from federated_opt.sweep.planning.dimensions import Sweep
from federated_opt.sweep.reporting import figures
from federated_opt.sweep.reporting.report_input import ReportInput
from federated_opt.sweep.results.outcomes import Outcome, SeedResult
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.results.standings import Standings
from tests.sweep.grids import GRID, page_of

LOSS = Metric.named("validation_loss")


def seed(*losses, **fields):
    curve = [[number, loss] for number, loss in enumerate(losses, 1)]
    return SeedResult(0, curve, [10 * n for n, _ in curve], losses[-1], **fields)


def trial(*seeds):
    return Outcome({"rounds": 20}, seeds, "0")


def test_trials_end_as_their_runs_do_and_a_budget_gets_their_rounds_back(tmp_path):
    """At a rate of zero the first evaluation stays the best, so a seed takes three rounds."""
    space = {"client.learning_rate": [0.1, 0.2, 0.3], "server.learning_rate": [0.0]}
    table = {"metric": "loss", "seeds": 2, "budget": 32, "space": space}
    tables = {**GRID, "rounds": 10, "eval_every": 1, "patience": 2, "sweep": table}
    result = fo.sweep.run(tables, out=tmp_path)
    assert [(row["status"], row["rounds"]) for row in result.trials] == [("completed", 6)] * 3
    alone = fo.simulation.run(result.best)
    assert alone.stopped_early
    assert result.history_frame()["validation_loss"][2] == alone.metrics["validation_loss"]
    assert "it ended after 3, 3 rounds" in page_of(tmp_path)


def test_window_counts_back_from_each_seeds_own_end():
    uneven = trial(seed(9, 4, 2), seed(9, 9, 9, 5, 1), seed(6, 2, 7, 8, kept_round=2))
    assert uneven.averaged(window=2).scores == [3, 3, 4]


def test_mean_curve_keeps_a_seed_that_ended_at_its_last_value():
    ranking = Ranking.of_settings([trial(seed(4, 2), seed(6, 4, 3, 1))], LOSS, is_sweep=True)
    drawn = figures.draw(ReportInput("", Standings([ranking]), [[]], {}))
    by_round, by_bytes = (drawn[name].axes[0].lines[0].get_xydata() for name in ("curves", "bytes"))
    np.testing.assert_array_equal(by_round, [[1, 5], [2, 3], [3, 2.5], [4, 1.5]])
    np.testing.assert_array_equal(by_bytes[:, 0], [10, 20, 25, 30])


@pytest.mark.parametrize(("loss", "is_pruned"), [(4, False), (6, True)])
def test_median_counts_the_trials_that_ended_earlier(loss, is_pruned):
    """In round 3 the three stand at 1, 5 and 7."""
    evidence = [trial(seed(3, 2, 1, 1)), trial(seed(5, 5)), trial(seed(7, 7))]
    reason = stopping.reason(Sweep(prune=True), seed(9, 8, loss).curve, {}, evidence, LOSS)
    assert (reason is not None) == is_pruned


@pytest.mark.parametrize(("pace", "is_pruned"), [(1, False), (0.1, True)])
def test_trial_has_all_its_rounds_to_catch_up_with_one_that_ended_early(pace, is_pruned):
    """From 15 after 5 of its 20 rounds, a pace of 1 would take it to 0."""
    curve = seed(*(15 + pace * left for left in (4, 3, 2, 1, 0))).curve
    sweep, evidence = Sweep(budget=100, sampler="gp"), [trial(seed(2, 2, 2, 2, 2, 2))]
    assert (stopping.reason(sweep, curve, {"rounds": 20}, evidence, LOSS) is not None) == is_pruned
