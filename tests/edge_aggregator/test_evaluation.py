import math

import numpy as np
import pytest

from edge_agent.federation.privacy.accountant import rho_to_epsilon
from edge_agent.federation.update_strategies import select_strategy
from edge_aggregator.strategy import ServerStrategy, TrainingSettings
from edge_lab.simulation.data_sources import SyntheticDataSource
from edge_lab.simulation.rounds import CameraFederation, InProcessFleet

TARGET = np.full(4, 0.75, np.float32)


def create_fleet(settings, window_count=60):
    sources = [SyntheticDataSource(TARGET, window_count) for _ in range(5)]
    fleet = InProcessFleet(sources, settings, rng=np.random.default_rng(0))
    return fleet, ServerStrategy.create_untrained(sources[0].shape)


@pytest.mark.parametrize("epsilon", [1, math.inf])
def test_report_has_the_errors_and_stays_within_the_budget(epsilon):
    settings = TrainingSettings(epsilon=epsilon, rounds=3)
    fleet, server = create_fleet(settings)
    assert fleet.execute_run(server, settings)
    errors, expected_after = server.report.errors, np.linalg.norm(server.weights - TARGET)
    assert errors.before == pytest.approx(1.5, abs=errors.margin + 0.05)
    change = errors.after - errors.before
    assert change == pytest.approx(expected_after - 1.5, abs=errors.change_margin + 0.05)
    assert server.report.participants == sorted(key.hex() for key in fleet.device_keys)
    assert fleet.handlers[0].ledger.get_release_count() == 5
    assert rho_to_epsilon(fleet.get_max_rho(), settings.delta) == pytest.approx(epsilon)


def start_evaluation(settings, window_count):
    fleet, server = create_fleet(settings, window_count)
    federation = CameraFederation(fleet, server, settings, window_count=5, evaluates=True)
    federation.run_round()
    return fleet, server, server.build_round_config(1)


@pytest.mark.parametrize("errors", [(1e30, 0), (0, 1e30), (-9, 9), (math.nan, 1), (math.inf, 1)])
def test_one_window_stays_within_the_sensitivity(errors):
    fleet, server, config = start_evaluation(TrainingSettings(epsilon=math.inf, rounds=1), 1)
    handler, strategy = fleet.handlers[0], select_strategy(config)
    handler.data_source.compute_count_errors = lambda *_: np.float32(errors)
    update = handler.compute_private_update(strategy, server.get_round_state(), 5)
    assert np.linalg.norm(update) <= strategy.sensitivity


def test_aborted_evaluation_still_makes_the_model():
    _, server, config = start_evaluation(TrainingSettings(rounds=1), 1)
    assert server.apply_round_result(config, [])
    assert server.report.errors is None
