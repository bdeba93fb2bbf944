import time

import numpy as np
import pytest

from edge_agent.engines.head_space import HeadSpace
from edge_agent.trainer.camera_store import CameraTrainingStore
from edge_agent.trainer.jobs import RequestHandler
from edge_agent.trainer.protocol import GradientRequest, WindowsRequest
from edge_agent.trainer.samples import Label, ModelLabel
from edge_agent.trainer.settings import LearningSettings

DAY_AGO_S = (time.time() - 86_400) // 60 * 60
MODEL_LABEL = ModelLabel(by="model", points=[(0.3, 0.3)], disagreement=1)
MINUTE = int(DAY_AGO_S // 60)


@pytest.fixture
def store(tmp_path, model):
    settings = LearningSettings(self_label=True)
    return CameraTrainingStore(
        tmp_path, tmp_path / "gate", settings, HeadSpace(model.bundle), model.compute_features
    )


def save_sample(store, image, second, points=None):
    sample = store.samples.save_frame(np.roll(image, second, 1), 256 * 192, DAY_AGO_S + second)
    if points:
        sample.set_label(Label(by="operator", points=[(0.5, 0.5)] * points))
    else:
        sample.set_label(MODEL_LABEL)
    return sample


def compute_gradient(store, model, minute):
    weights = np.full(store.space.size, 0.01, np.float32)
    request = GradientRequest(window=f"gate/{MINUTE + minute}", weights=weights)
    return RequestHandler({"gate": store}, model.settings).handle_request(request).values.tolist()


def test_windows_group_frames_by_minute_and_omit_recent_model_labels(store, model, street):
    for second in (0, 59, 60):
        save_sample(store, street, second)
    store.samples.save_frame(street[::-1], 256 * 192, time.time()).set_label(MODEL_LABEL)
    listed = RequestHandler({"gate": store}, model.settings).handle_request(WindowsRequest())
    assert listed.windows == [f"gate/{MINUTE}", f"gate/{MINUTE + 1}"]


def test_windows_gradient_ignores_other_windows_even_damaged_ones(store, model, street):
    save_sample(store, street, 0)
    alone = compute_gradient(store, model, 0)
    assert any(alone)
    others = [save_sample(store, street, 60 * minute, points=40) for minute in range(1, 6)]
    others[0].label_file.write_text("{")
    assert compute_gradient(store, model, 0) == alone
    assert not any(compute_gradient(store, model, 1))
    assert not any(compute_gradient(store, model, 99))
