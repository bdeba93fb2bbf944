from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from edge_agent.daemon.federation_source import TrainerDataSource
from edge_agent.datasets.reader import read_dataset
from edge_agent.errors import UserError
from edge_agent.trainer.camera_store import CameraTrainingStore, write_fleet_correction
from edge_agent.trainer.fit import Objective, compute_gradient
from edge_agent.trainer.labeling import Example
from edge_agent.trainer.personalization import fit_personal_head, train_camera
from edge_agent.trainer.samples import Label, ModelLabel
from edge_agent.trainer.settings import LearningSettings
from edge_lab.simulation.scoring import build_example, compute_head_mae


def save_doubled_labels(store, frames):
    """Labels that say the model sees half of the people."""
    for minute, frame in enumerate(frames):
        sample = store.samples.save_frame(frame, 10**6, 60 * minute)
        sample.set_label(Label(by="operator", points=store.predict_points(sample).tolist() * 2))


def test_better_head_goes_live_and_rolls_back(store, frames, model):
    save_doubled_labels(store, frames)
    sample = store.samples.list_samples()[0]
    suggested = store.predict_points(sample)
    outcome = train_camera(store)
    assert outcome.went_live
    assert outcome.mae_after < 0.7 * outcome.mae_before
    assert (
        model.predict(frames[0], store.load_live_head()).count
        > 1.3 * model.predict(frames[0]).count
    )
    assert store.heads.read().inputs == store.compute_input_digest()
    assert store.predict_points(sample).tolist() == suggested.tolist()
    assert not train_camera(store).went_live

    store.heads.roll_back(store.space, 0)
    assert store.load_live_head() is None
    with pytest.raises(UserError, match="nothing to roll back"):
        store.heads.roll_back(store.space, 0)


def test_after_a_new_trunk_the_head_is_rebuilt_from_the_labels(store, frames, model, monkeypatch):
    save_doubled_labels(store, frames)
    train_camera(store)
    monkeypatch.setattr(store.space, "trunk_hash", "f" * 64)
    assert store.load_live_head() is None
    assert store.heads.read().inputs != store.compute_input_digest()
    assert train_camera(store).went_live
    assert {f.name.split(".")[1] for f in store.samples.directory.glob("*.npz")} == {"f" * 16}


def test_personal_model_stays_live_after_its_labels_are_erased(store, frames, model):
    save_doubled_labels(store, frames)
    train_camera(store)
    live = store.heads.read().get_live_head(store.space)
    for sample in store.samples.list_samples():
        sample.erase_files()
    assert not train_camera(store).went_live
    assert store.heads.read().get_live_head(store.space) == live


def test_personal_model_survives_a_fleet_restart_without_labels(store, frames, model, tmp_path):
    save_doubled_labels(store, frames)
    train_camera(store)
    store.samples.erase_files()
    learning = SimpleNamespace(stores=[])
    source = TrainerDataSource(tmp_path, model.bundle, learning)
    source.receive_global_model(0, store.space.create_zeros())
    assert not store.is_training_due()
    source.receive_global_model(1, np.full(store.space.size, 0.001, np.float32))
    assert not train_camera(store).went_live
    source.withdraw_models()
    assert store.build_summary()["source"] == "personal"


def test_owners_rollback_withdraws_a_personal_model_on_the_fleets(store, frames, model, tmp_path):
    source = TrainerDataSource(tmp_path, model.bundle, SimpleNamespace(stores=[]))
    source.receive_global_model(1, np.full(store.space.size, 0.001, np.float32))
    assert train_camera(store).went_live
    assert store.build_summary()["source"] == "fleet"
    save_doubled_labels(store, frames)
    assert train_camera(store).went_live
    source.receive_global_model(0, store.space.create_zeros())
    source.withdraw_models()
    assert store.load_live_head() is None
    assert store.is_training_due()


def test_too_few_labels_keep_the_current_head(store, frames, model):
    save_doubled_labels(store, frames[:7])
    assert train_camera(store).message.endswith("label 8 frames or more")


def test_large_model_labels_only_what_people_did_not(store, frames):
    store.settings = LearningSettings(self_label=True)
    damaged, first, second = (store.samples.save_frame(frames[i], 10**6, i) for i in range(3))
    (damaged.directory / f"{damaged.name}.jpg").write_bytes(b"")
    second.set_label(Label(by="operator", points=[]))
    store.label_with_model(1)
    label, count = first.load_label(), len(store.predict_points(first))
    assert (label.by, first.corrected) == ("model", False)
    assert len(label.points) == pytest.approx(count, abs=3)
    assert label.disagreement == pytest.approx(abs(len(label.points) - count), abs=0.51)
    assert second.load_label().points == []
    assert train_camera(store).model_labelled


def test_model_labels_never_replace_a_head_fitted_to_peoples_labels(store, frames):
    store.settings = LearningSettings(self_label=True)
    save_doubled_labels(store, frames)
    assert train_camera(store).went_live
    store.samples.erase_files()
    for minute, frame in enumerate(frames):
        sample = store.samples.save_frame(frame, 10**6, 60 * minute + 1)
        sample.set_label(ModelLabel(by="model", points=[], disagreement=0))
    assert "people's labels" in train_camera(store).message


def test_cameras_with_too_few_labels_pool_them(store, frames, space, model, tmp_path):
    other = CameraTrainingStore(
        tmp_path, tmp_path / "cameras/other", store.settings, space, model.compute_features
    )
    save_doubled_labels(store, frames[:4])
    assert not train_camera(store).went_live
    save_doubled_labels(other, frames[4:])
    assert store.is_training_due()
    outcome = train_camera(store)
    assert (outcome.went_live, outcome.labelled, outcome.pooled) == (True, 8, 4)


@pytest.mark.parametrize("count", [0, 1, 37, 2000])
def test_typed_count_gives_that_many_points(store, frames, count):
    sample = store.samples.save_frame(frames[0], 10**6, 0)
    assert store.predict_points(sample, count).shape == (count, 2)


def test_broken_heads_are_rejected(space):
    shipped, get_rejection_reason = space.shipped, space.references.get_rejection_reason
    assert get_rejection_reason(shipped, shipped) is None
    zero = replace(shipped, weight=0 * shipped.weight, bias=0 * shipped.bias)
    assert "reference" in get_rejection_reason(zero, shipped)
    assert "not finite" in get_rejection_reason(
        replace(shipped, bias=shipped.bias * np.nan), shipped
    )
    assert "reference crowd" in get_rejection_reason(
        replace(shipped, bias=shipped.bias - 1), shipped
    )


def test_fleet_weights_that_fail_the_reference_check_are_not_served(store, space, model, tmp_path):
    darker = np.linalg.solve(space.basis, np.eye(space.size)[-1] * -2)
    write_fleet_correction(tmp_path, space, darker)
    assert "reference crowd" in train_camera(store).message
    assert store.load_live_head() is None


def test_gradient_matches_finite_differences(space, model, frames):
    objective = Objective(
        space, Example("a", model.compute_features(frames[0]), np.float32([[0.4, 0.3]]))
    )
    step = 0.01 * torch.eye(space.size)[5]
    slope = float(objective(step) - objective(-step)) / 0.02
    assert compute_gradient([objective], space.create_zeros())[5] == pytest.approx(
        slope, rel=0.05, abs=0.05
    )


def test_training_on_empty_scenes_preserves_crowd_counts(samples, space, model, frames):
    no_points = np.empty((0, 2), np.float32)
    quiet = [
        Example(str(n), model.compute_features(frame), no_points) for n, frame in enumerate(frames)
    ]
    head = space.build_head(fit_personal_head(space, quiet, space.create_zeros()).correction)
    images = read_dataset(samples / "shanghaitech/part_B_final")
    crowds = [build_example(image, model) for image in images if image.split == "test"]
    before, after = (sum(c.predict_count(h) for c in crowds) for h in (space.shipped, head))
    assert after == pytest.approx(before, rel=0.15)
    assert compute_head_mae(head, quiet) < compute_head_mae(space.shipped, quiet)


def test_labels_have_a_warning_for_14_days_before_they_expire(store, frames):
    store.samples.save_frame(frames[0], 10**6, 0).set_label(Label(by="operator", points=[]))
    assert store.samples.describe_expiring_labels(165 * 86_400) is None
    assert "1, the first in 13.0 days" in store.samples.describe_expiring_labels(167 * 86_400)
    assert "keep_days=180" in store.build_summary()["expiry_warning"]
