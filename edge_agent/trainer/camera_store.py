"""A camera's training state: its samples, its head history and the fleet's correction."""

import fcntl
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edge_agent.common.arrays import Floats, Image
from edge_agent.common.records import JsonRecord
from edge_agent.common.schema import StrictModel
from edge_agent.common.versions import Version1
from edge_agent.engines.head import Head
from edge_agent.engines.head_space import Correction, HeadSpace
from edge_agent.errors import UserError
from edge_agent.trainer.labeling import Example, ModelLabeler, density_to_points, scale_to_points
from edge_agent.trainer.samples import ModelLabel, Sample, SampleStore, Version2
from edge_agent.trainer.settings import MIN_LABELLED, LearningSettings

_KEPT_HEADS = 10
"""For each trunk."""
_MAX_MIXED_SAMPLES = 40
"""Of model-labelled frames, a personal head learns from this many, evenly spaced in time."""
_ROLLBACK_PREFIX = "rolled back"
_MIN_POOLING_LABELS = 3
"""A camera needs this many labels of its own to check a head that other cameras' labels fit."""
_log = logging.getLogger(__name__)


class TrainingOutcome(StrictModel):
    """The result of one training run."""

    time_s: float
    message: str
    went_live: bool
    labelled: int = 0
    model_labelled: bool = False
    pooled: int = 0
    """How many of the `labelled` frames came from the device's other cameras."""
    mae_before: float | None = None
    """Of the head that was live, on labels that it was not fitted to."""
    mae_after: float | None = None
    mae_shipped: float | None = None
    """Of the shipped model, on the same labels."""
    mae_fleet: float | None = None
    """Of the fleet's weights alone. None on a camera that has none."""


class LiveHead(StrictModel):
    trunk_hash: str
    correction: list[float]
    """The fleet's and the camera's own, added."""
    held_out: dict[str, float]
    """The held-out count of each sample that it was fitted to."""
    outcome: TrainingOutcome
    fleet_digest: str | None = None
    """`compute_fleet_digest` of the weights that it was fitted on; None if that is unknown."""


def compute_fleet_digest(correction: Correction) -> str:
    """Return an identifier of the fleet's weights, which is empty for the shipped model."""
    return hashlib.sha256(correction.tobytes()).hexdigest() if correction.any() else ""


class HeadHistory(JsonRecord):
    version: Version2 = 2
    """Format 2 adds `pooled`, `mae_shipped` and `mae_fleet` to each outcome."""
    stack: tuple[LiveHead, ...] = ()
    """The last head of the serving trunk is live; those before it are there to roll back to."""
    inputs: str = ""
    """A digest of what the last run learnt from."""
    last: TrainingOutcome | None = None

    def get_live_head(self, space: HeadSpace) -> LiveHead | None:
        """None means the bundle's own head, which also serves after a change of trunk."""
        return next((h for h in reversed(self.stack) if h.trunk_hash == space.trunk_hash), None)

    @property
    def rollback_time_s(self) -> float | None:
        """When the operator rolled back, unless training has run since."""
        last = self.last
        return last.time_s if last and last.message.startswith(_ROLLBACK_PREFIX) else None


class HeadFile:
    def __init__(self, camera_dir: Path) -> None:
        self.path = camera_dir / "heads.json"

    def read(self) -> HeadHistory:
        return HeadHistory.load(self.path) or HeadHistory()

    def record_outcome(
        self, inputs: str, outcome: TrainingOutcome, head: LiveHead | None = None
    ) -> None:
        """Store `outcome` with the digest of its `inputs`, and activate `head` if there is one."""
        with self._lock_heads() as heads:
            stack = heads.stack
            if head:
                same_trunk = [old for old in stack if old.trunk_hash == head.trunk_hash]
                other_trunks = [old for old in stack if old.trunk_hash != head.trunk_hash]
                stack = (*other_trunks[-_KEPT_HEADS:], *[*same_trunk, head][-_KEPT_HEADS:])
            HeadHistory(stack=stack, inputs=inputs, last=outcome).save(self.path)

    def roll_back(self, space: HeadSpace, now_s: float) -> TrainingOutcome:
        """Restore the previous head. The scheduler does not retrain until the labels change."""
        with self._lock_heads() as heads:
            if not (live := heads.get_live_head(space)):
                raise UserError("the shipped model is live, so there is nothing to roll back")
            stack = tuple(head for head in heads.stack if head is not live)
            has_previous = any(head.trunk_hash == space.trunk_hash for head in stack)
            message = f"{_ROLLBACK_PREFIX} to the {'previous' if has_previous else 'shipped'} model"
            outcome = TrainingOutcome(time_s=now_s, message=message, went_live=False)
            HeadHistory(stack=stack, inputs=heads.inputs, last=outcome).save(self.path)
        return outcome

    def withdraw_heads(self, space: HeadSpace, fleet: Correction, now_s: float) -> None:
        """Delete the trunk's heads, except those fitted on `fleet` or on the shipped model."""
        valid_digests = "", compute_fleet_digest(fleet)
        with self._lock_heads() as heads:
            stack = tuple(
                head
                for head in heads.stack
                if head.trunk_hash != space.trunk_hash or head.fleet_digest in valid_digests
            )
            if stack != heads.stack:
                message = "the fleet's owner withdrew the model"
                outcome = TrainingOutcome(time_s=now_s, message=message, went_live=False)
                HeadHistory(stack=stack, last=outcome).save(self.path)

    @contextmanager
    def _lock_heads(self) -> Iterator[HeadHistory]:
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield self.read()
        finally:
            os.close(descriptor)


class FleetHead(JsonRecord):
    version: Version1 = 1
    trunk_hash: str
    correction: list[float]


def _get_fleet_head_path(state_dir: Path) -> Path:
    return state_dir / "fleet-head.json"


def read_fleet_correction(state_dir: Path, space: HeadSpace) -> Correction:
    """Return the fleet's newest weights, whether or not any camera here took them; else zeros.

    Suggested points come from these, never from a personal head: through that, one window's
    labels would leak into another's.
    """
    head = FleetHead.load(_get_fleet_head_path(state_dir))
    if head and head.trunk_hash == space.trunk_hash and len(head.correction) == space.size:
        return np.array(head.correction, np.float32)
    return space.create_zeros()


def write_fleet_correction(state_dir: Path, space: HeadSpace, correction: Correction) -> None:
    """Store the fleet's newest weights, a (space.size,) `correction`, in `state_dir`."""
    head = FleetHead(trunk_hash=space.trunk_hash, correction=correction.tolist())
    head.save(_get_fleet_head_path(state_dir))


class CameraTrainingStore:
    """Shared by the daemon, the trainer worker and the commands."""

    def __init__(
        self,
        state_dir: Path,
        camera_dir: Path,
        settings: LearningSettings,
        space: HeadSpace,
        features: Callable[[Image], Floats],
    ) -> None:
        self.settings, self.space = settings, space
        self.samples, self.heads = SampleStore(camera_dir, settings), HeadFile(camera_dir)
        self._state_dir, self._features = state_dir, features

    def load_fleet_correction(self) -> Correction:
        return read_fleet_correction(self._state_dir, self.space)

    def load_live_head(self) -> Head | None:
        """Return the head that should serve; None for the bundle's. Raises `UserError`."""
        live = self.heads.read().get_live_head(self.space)
        if not live:
            return None
        correction = np.array(live.correction, np.float32)
        fits = len(correction) == self.space.size
        if reason := self.space.get_rejection_reason(correction) if fits else "its size is wrong":
            raise UserError(f"{self.heads.path}: the model is refused, as {reason}; roll it back")
        return self.space.build_head(correction)

    def load_features(self, sample: Sample) -> Floats:
        """Return the sample's (rows, columns, features) trunk output, from cache if possible."""
        return sample.load_features(self.space.trunk_hash, self._features)

    def predict_points(self, sample: Sample, count: int | None = None) -> Floats:
        """Return the global model's points, or exactly `count` points where it sees people."""
        head = self.space.build_head(self.load_fleet_correction())
        density = head.compute_density(self.load_features(sample))
        return density_to_points(density) if count is None else scale_to_points(density, count)

    def list_unlabelled_samples(self) -> list[Sample]:
        """Return the samples that the large model has yet to label, oldest first."""
        samples = self.samples.list_samples() if self.settings.self_label else []
        return [sample for sample in samples if not sample.label_file.exists()]

    def label_with_model(self, threads: int | None) -> None:
        """Store the large model's label, and the features, of each unlabelled sample."""
        labeler = None
        for sample in self.list_unlabelled_samples():
            labeler = labeler or ModelLabeler(threads)
            try:
                points = labeler.predict_points(sample.load_image()).tolist()
                count = float(self.space.shipped.compute_density(self.load_features(sample)).sum())
            except UserError as error:  # An erased or damaged frame must not stop the others.
                _log.warning("Sample %s was not labelled: %s", sample.name, error)
                continue
            difference = round(abs(count - len(points)), 2)
            sample.set_label(ModelLabel(by="model", points=points, disagreement=difference))

    def load_example(self, sample: Sample) -> Example | None:
        """Return None if the sample has no label, or has just been erased."""
        if not (label := sample.load_label()) or not sample.has_image():
            return None
        points = np.array(label.points, np.float32).reshape(-1, 2)
        return Example(sample.name, self.load_features(sample), points)

    def list_trainable_samples(self) -> list[Sample]:
        """Return the samples that have a label to learn from."""
        return [
            sample
            for sample in self.samples.list_samples()
            if sample.corrected or (self.settings.self_label and sample.label_file.exists())
        ]

    def _list_pooled_samples(self) -> list[Sample]:
        """Return other cameras' newest labels by people, if this camera has too few alone."""
        own_count = sum(sample.corrected for sample in self.samples.list_samples())
        if not _MIN_POOLING_LABELS <= own_count < MIN_LABELLED:
            return []
        pooled = []
        for directory in sorted(self._state_dir.glob("cameras/*/")):
            if (store := SampleStore(directory, self.settings)).directory != self.samples.directory:
                # No camera outweighs the others.
                pooled += [s for s in store.list_samples() if s.corrected][-MIN_LABELLED:]
        return pooled

    def select_training_samples(self) -> list[Sample]:
        """Return what the personal head learns from.

        That is the first of these with `MIN_LABELLED` frames: the camera's own labels by people,
        those of all the device's cameras, or its own with the large model's.
        """
        trainable = self.list_trainable_samples()
        corrected = [sample for sample in trainable if sample.corrected]
        if len(corrected) >= MIN_LABELLED:
            return corrected
        pooled = self._list_pooled_samples()
        if pooled and len(corrected) + len(pooled) >= MIN_LABELLED:
            return pooled + corrected
        step = math.ceil(len(trainable) / _MAX_MIXED_SAMPLES)
        return [s for index, s in enumerate(trainable) if s.corrected or index % step == 0]

    def compute_input_digest(self) -> str:
        """Return a digest of all that training reads; empty if there is nothing to learn from."""
        samples = self.list_trainable_samples() + self._list_pooled_samples()
        fleet = self.load_fleet_correction()
        if not samples and not fleet.any():
            return ""
        labels = [(sample.name, sample.corrected and sample.load_label()) for sample in samples]
        parts = self.space.trunk_hash, self.settings.loss, fleet.tolist(), labels
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def is_training_due(self) -> bool:
        """Return whether the inputs changed. Only new labels or fleet weights end a rollback."""
        heads = self.heads.read()
        if self.compute_input_digest() in ("", heads.inputs):
            return False
        if (rollback_time_s := heads.rollback_time_s) is None:
            return True
        samples = self.list_trainable_samples()
        paths = [s.label_file for s in samples] + [_get_fleet_head_path(self._state_dir)]
        times_s = [s.kept_s for s in samples] + [p.stat().st_mtime for p in paths if p.exists()]
        return max(times_s, default=0) > rollback_time_s

    def get_retirement_notice(self) -> str | None:
        """Return a message if the camera's model was fitted to other weights than now serve."""
        heads = self.heads.read()
        if not heads.stack or heads.get_live_head(self.space):
            return None
        if heads.inputs == self.compute_input_digest() != "":
            return None  # It was refitted, and the outcome says why the shipped model stays.
        remedy = (
            "it is refitted from the kept labels"
            if self.is_training_due()
            else f"train on {MIN_LABELLED} labelled frames or more to replace it"
        )
        return f"this camera's model was retired with the weights that it was fitted to; {remedy}"

    def build_summary(self) -> dict[str, Any]:
        """Return the body of `GET /learning`, as docs/learning.md describes it."""
        samples, heads = self.samples.list_samples(), self.heads.read()
        live, last = heads.get_live_head(self.space), heads.last
        if last and (notice := self.get_retirement_notice()):
            last = TrainingOutcome(time_s=last.time_s, message=notice, went_live=False)
        source = "shipped"
        if live and any(live.correction):
            source = "personal" if len(live.held_out) >= MIN_LABELLED else "fleet"
        return {
            "source": source,
            "expiry_warning": self.samples.describe_expiring_labels(time.time()),
            "keep_frames": self.settings.keep_frames,
            "frames": len(samples),
            "labelled": sum(sample.corrected for sample in samples),
            "model_labelled": sum(not s.corrected for s in self.list_trainable_samples()),
            "live": live.outcome.model_dump() if live else None,
            "last": last.model_dump() if last else None,
        }
