import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.analytics.body_scale import BodyScale
from edge_agent.analytics.lines import LineCounter
from edge_agent.analytics.settings import LineSettings

A, B = 485, 515


def count_crossings(frames):
    """Return (in, out) at an upright line at x = 500. A frame is a list of feet, as x or (x, y)."""
    counter = LineCounter()
    counter.apply_settings({"door": LineSettings(points=((0.5, 0.8), (0.5, 0.2)))})
    for index, people in enumerate(frames):
        feet = [person if isinstance(person, tuple) else (person, 500) for person in people]
        boxes = np.array([[x - 20, y - 100, x + 20, y] for x, y in feet], np.float32).reshape(-1, 4)
        counter.update(boxes, (1000, 1000), index / 10, None, BodyScale(1000))
    return counter.totals["door", "in"], counter.totals["door", "out"]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        pytest.param([[x] for x in range(400, 600, 10)], (1, 0), id="left to right"),
        pytest.param([[x] for x in range(600, 400, -10)], (0, 1), id="right to left"),
        pytest.param([[A], [A], [A], [B], [A], [A], [A]], (0, 0), id="flicker"),
        pytest.param([[A], [A], [A], [B], [B], [B]], (1, 0), id="the same step, kept"),
        pytest.param([[A, 700], [], [B, 300], []] * 5, (0, 0), id="unconfirmed on both sides"),
        pytest.param([[495], [505], [505]] * 20, (0, 0), id="standing on the line"),
        pytest.param(([[488]] * 3 + [[512]] * 3) * 9, (0, 0), id="swaying over the line"),
        pytest.param([[(x, 950)] for x in range(400, 600, 10)], (0, 0), id="around the end"),
        pytest.param([[x, (1000 - x, 510)] for x in range(400, 600, 10)], (1, 1), id="passing"),
        pytest.param(
            [[] if 460 < x < 540 else [x] for x in range(350, 650, 10)], (1, 0), id="hidden"
        ),
    ],
)
def test_crossing_counts_match_expected(frames, expected):
    assert count_crossings(frames) == expected


@given(st.lists(st.integers(-12, 12), max_size=150))
def test_net_crossing_count_matches_final_side(steps):
    path = (450 + np.cumsum([0, 0, 0, *steps])).tolist()
    path += list(range(path[-1], 700, 10)) + [max(path[-1], 700)] * 3
    entered, left = count_crossings([[x] for x in path])
    assert entered - left == 1
