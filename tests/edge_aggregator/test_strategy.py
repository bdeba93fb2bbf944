import math

import numpy as np
import pytest

from edge_agent.errors import UserError
from edge_agent.federation.privacy.accountant import rho_to_epsilon
from edge_agent.federation.round_config import COUNT_SCALE, ModelSpec
from edge_aggregator.secure_aggregation import CohortSum
from edge_aggregator.strategy import ServerStrategy, TrainingSettings
from tests.federation.fleets import TARGET, make_fleet

DEFAULTS = TrainingSettings()


def create_server(fleet):
    return ServerStrategy.create_untrained(fleet.handlers[0].data_source.shape)


@pytest.mark.parametrize("keep", [1, 0.5])
def test_private_run_learns_and_spends_each_window_once(keep):
    fleet = make_fleet([70] * 5, epsilon=1)
    training, settings = create_server(fleet), TrainingSettings(keep=keep)
    assert fleet.execute_run(training, settings)
    assert np.linalg.norm(training.weights - TARGET) < 0.7 * np.linalg.norm(TARGET)
    spent = fleet.handlers[0].ledger.get_spending()
    assert (spent.trained, spent.releases) == (70, 22)
    assert 0.999 < rho_to_epsilon(spent.max_rho, 1e-5) <= 1
    assert not fleet.execute_run(training, settings)


def test_model_is_unchanged_after_a_year_without_labels():
    fleet = make_fleet([0] * 5, epsilon=1)
    training = ServerStrategy(fleet.handlers[0].data_source.shape, TARGET.copy())
    assert not any(fleet.execute_run(training, DEFAULTS) for _ in range(365))
    assert (training.weights == TARGET).all()


def test_small_daily_window_counts_accumulate_to_a_run():
    fleet = make_fleet([0] * 5, epsilon=1)
    training = create_server(fleet)
    for day in range(30):
        for handler in fleet.handlers:
            handler.data_source.held += [f"{day} {minute}" for minute in range(10)]
        if fleet.execute_run(training, DEFAULTS):
            break
    assert training.weights.any()
    assert fleet.handlers[0].ledger.get_spending().trained == 10 * (day + 1)


def test_recount_finds_windows_below_the_daily_noise():
    fleet = make_fleet([0] * 5, epsilon=1)
    training = create_server(fleet)
    for day in range(125):
        for handler in fleet.handlers:
            handler.data_source.held.append(str(day))
        if fleet.execute_run(training, DEFAULTS):
            break
    assert np.linalg.norm(training.weights - TARGET) < np.linalg.norm(TARGET)
    assert rho_to_epsilon(fleet.handlers[0].ledger.get_spending().max_rho, 1e-5) <= 1


def test_only_the_chosen_layers_move():
    fleet = make_fleet([20] * 5)
    training = ServerStrategy.create_untrained(
        ModelSpec("synthetic", (("a", 10), ("b", 4), ("c", 10)))
    )
    fleet.execute_run(
        training, TrainingSettings(epsilon=math.inf, layers=("a", "c"), rounds=4, keep=1)
    )
    assert not training.weights[10:14].any()
    assert training.weights[[0, 23]].all()
    with pytest.raises(UserError, match="choose from a, b, c"):
        training.start_run(TrainingSettings(layers=("d",)))


def test_excessive_sigma_is_rejected_before_the_count_round():
    training = ServerStrategy.create_untrained(ModelSpec("t", (("head", 10_000),)))
    with pytest.raises(UserError, match="lower value_bits"):
        training.start_run(TrainingSettings(epsilon=0.1, value_bits=16))
    assert training.run is None


def test_invalid_sum_is_clipped_to_one_step():
    training = ServerStrategy.create_untrained(ModelSpec("t", (("head", 24),)))
    training.start_run(TrainingSettings(rounds=1, keep=1))
    training.apply_round_result(
        training.build_round_config(1), [CohortSum(np.array([500 * COUNT_SCALE]), 5, 0)]
    )
    assert training.apply_round_result(
        training.build_round_config(1), [CohortSum(np.full(24, 2**30), 5, 0)]
    )
    assert np.linalg.norm(training.weights) == pytest.approx(DEFAULTS.step, rel=0.01)


def test_default_round_of_the_largest_cohort_uploads_under_64_kb():
    fleet = make_fleet([0] * 32, epsilon=1, target=np.zeros(100_000))
    training = create_server(fleet)
    training.start_run(DEFAULTS)
    training.run.round, training.run.windows = 1, 10_000
    assert fleet.compute_secure_sums(training.build_round_config(1), training.weights)
    assert fleet.uploaded_bytes / 32 < 64_000
