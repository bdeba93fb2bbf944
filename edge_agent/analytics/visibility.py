"""Detect a loss of visibility that makes the model miss people, in the whole view or one zone.

The image says where detail has been lost (`detail.py`). Whether that loss matters is left to the
model: the same loss is applied to an earlier, clear frame with people, which is counted again.
No threshold therefore depends on how robust the weights are.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from edge_agent.analytics.degradation import VISIBLE_NOISE_LEVELS, Degradation
from edge_agent.analytics.detail import TEXTURE_BAND, Comparison, Detail, DetailReference, Mask
from edge_agent.analytics.rotation import Predict
from edge_agent.analytics.zones import WHOLE_VIEW
from edge_agent.common.array_file import Arrays
from edge_agent.common.arrays import Floats, Image
from edge_agent.engines.geometry import resize_density
from edge_agent.engines.prediction import Prediction

_CHECK_INTERVAL_S = 1.0
"""A frame whose count has dropped is checked at once."""
_SUSPECT_GAIN, _CLEAR_GAIN = 0.65, 0.8
_SEVERE_GAIN = 0.15
"""A loss down to this gain needs no probe if the count has dropped, or no probe image exists."""
_MIN_LOST_COUNT, _MIN_LOST_FRACTION = 1.5, 0.15
_MASS_LOSS_COUNT = 5.0
_HEAVY_NOISE_LEVELS = 10
_MIN_AREA_AFTER_DROP, _MIN_AREA = 0.15, 0.5
"""The fraction of a zone that must have lost detail, with and without a drop in its count."""
_GLOBAL_FRACTION, _SAME_STRUCTURE_CORRELATION = 0.75, 0.6
_MIN_RETENTION_AFTER_DROP, _MIN_RETENTION = 0.82, 0.7
_MIN_PROBE_COUNT = 3.0
_PROBE_HALF_LIFE_S = 86_400.0
_COUNT_SMOOTHING_S = 2.0
_RECOVERY_S = 2.0
_SAVE_INTERVAL_S = 300.0
_MIN_LANDMARK_CELLS, _MIN_LANDMARK_FRACTION = 10, 0.45
_MIN_PEAK_ENERGY, _MIN_PEAK_SHARPNESS = 3.0, 0.3
"""Without a history, a view whose strongest edges are weaker or softer than this is degraded."""


@dataclass(frozen=True)
class VisibilityLoss:
    zones: frozenset[str]
    """The ids of the zones whose counts are unknown. It always includes the whole view."""
    cause: str
    """A predicate for "the picture", such as "is blurred"."""


@dataclass(frozen=True, eq=False)
class _Observation:
    detail: Detail
    comparison: Comparison
    density: Floats
    is_occupied: Mask
    is_suspect: Mask
    is_comparable: Mask


class VisibilityMonitor:
    """Use it from one thread. With `is_view_confirmed`, the first frame is taken as clear.

    `save_reference` receives the reference every few minutes of good visibility. Given back as
    `stored_reference`, it lets the monitor notice a loss that began while the daemon was off.
    """

    def __init__(
        self,
        stored_reference: Arrays | None = None,
        save_reference: Callable[[Arrays], None] | None = None,
        *,
        is_view_confirmed: bool = False,
    ) -> None:
        self._is_view_confirmed, self._save_reference = is_view_confirmed, save_reference
        self._reference: DetailReference | None = None
        self._previous_detail: Detail | None = None
        self._image_shape: tuple[int, ...] = ()
        self._loss: VisibilityLoss | None = None
        self._checked_s = self._last_loss_s = self._saved_s = -math.inf
        self._lost_zones: set[str] = set()
        self._checked_counts: dict[str, float] = {}
        self._expected_density: Floats = np.zeros(0, np.float32)
        """People per cell when each cell was last clear."""
        self._was_occupied: Mask = np.zeros(0, bool)
        self._is_held: Mask = np.zeros(0, bool)
        """The cells that keep their occupancy, since the model cannot be trusted there."""
        self._probe_image: Image | None = None
        self._probe_count, self._probe_s = 0.0, 0.0
        self._retentions: dict[Degradation, float] = {}
        if stored_reference:
            self._reference = DetailReference(stored_reference)
            self._image_shape = tuple(stored_reference["image_shape"].tolist())
            self._expected_density = stored_reference["density"]
            self._was_occupied = stored_reference["is_occupied"]
            self._is_held = np.zeros_like(self._was_occupied)

    def detect_loss(
        self,
        image: Image,
        prediction: Prediction,
        zone_weights: Mapping[str, Floats],
        predict: Predict | None,
        now_s: float,
    ) -> VisibilityLoss | None:
        """Check the frame `image`, whose `prediction` has the shape of each of `zone_weights`."""
        counts = {name: float(np.vdot(w, prediction.density)) for name, w in zone_weights.items()}
        has_dropped = any(
            previous - counts.get(name, previous) > max(_MIN_LOST_COUNT, 0.1 * previous)
            for name, previous in self._checked_counts.items()
        )
        elapsed_s = now_s - self._checked_s
        if elapsed_s < _CHECK_INTERVAL_S and (self._loss or not has_dropped):
            return self._loss
        self._checked_s, self._checked_counts = now_s, counts
        if loss := self._check_frame(image, prediction, zone_weights, predict, elapsed_s):
            zones = loss.zones | self._loss.zones if self._loss else loss.zones
            self._loss, self._last_loss_s = VisibilityLoss(zones, loss.cause), now_s
        elif now_s - self._last_loss_s >= _RECOVERY_S:
            self._loss = None
        return self._loss

    def _check_frame(
        self,
        image: Image,
        prediction: Prediction,
        zone_weights: Mapping[str, Floats],
        predict: Predict | None,
        elapsed_s: float,
    ) -> VisibilityLoss | None:
        detail = Detail.measure_image(image)
        grid_wh = detail.noise.shape[1], detail.noise.shape[0]
        density = resize_density(prediction.density, grid_wh)
        is_occupied = _find_occupied_cells(density, prediction)
        if not self._reference or self._image_shape != image.shape:
            if not self._is_view_confirmed and _is_without_edges(detail):
                return VisibilityLoss(frozenset(zone_weights), "has no sharp detail")
            self._reset_reference(image, detail, density, is_occupied)
        assert self._reference
        # People who faded during a fault are still expected, or a plain floor would end it.
        is_expected = is_occupied | (self._was_occupied & self._is_held)
        comparison = self._reference.compare_detail(detail, is_expected)
        is_noisy = comparison.added_noise >= VISIBLE_NOISE_LEVELS
        is_suspect = (comparison.gain < _SUSPECT_GAIN) | is_noisy
        causes, previous_detail, self._previous_detail = {}, self._previous_detail, detail
        if is_suspect.any():
            is_cut = previous_detail is not None and detail.is_unrelated_to(previous_detail)
            is_other_view = is_cut or self._reference.is_other_view(detail, comparison)
            if is_other_view and not _is_without_edges(detail):
                self._reset_reference(image, detail, density, is_occupied)
                return None
            is_comparable = self._reference.find_known_cells(is_occupied) & (
                is_expected == is_occupied
            )
            observation = _Observation(
                detail, comparison, density, is_expected, is_suspect, is_comparable
            )
            for name, weights in zone_weights.items():
                cell_weights = np.asarray(cv2.resize(weights, grid_wh), np.float32)
                was_lost = name in self._lost_zones
                if cause := self._find_cause(observation, cell_weights, predict, was_lost=was_lost):
                    causes[name] = cause
        loss, self._lost_zones = None, set(causes)
        if causes:
            loss = VisibilityLoss(frozenset({WHOLE_VIEW, *causes}), next(iter(causes.values())))
        self._is_held = is_suspect & bool(loss)
        self._was_occupied = is_occupied | (self._was_occupied & self._is_held)
        is_trusted = ~self._is_held & (is_expected == is_occupied) & (not loss)
        self._reference.update(detail, comparison, is_occupied, is_trusted, elapsed_s)
        is_clear = (comparison.gain >= _CLEAR_GAIN) & ~is_noisy
        rate = -math.expm1(-elapsed_s / _COUNT_SMOOTHING_S)
        self._expected_density += (density - self._expected_density) * (rate * is_clear)
        if not loss and is_clear.mean() > 0.75:
            self._update_probe_image(image, prediction.count)
            self._save_reference_if_due(self._reference)
        return loss

    def _save_reference_if_due(self, reference: DetailReference) -> None:
        # The probe image shows people, so it is never stored.
        if self._save_reference and self._checked_s - self._saved_s >= _SAVE_INTERVAL_S:
            self._saved_s = self._checked_s
            arrays = {"density": self._expected_density, "is_occupied": self._was_occupied}
            shape = {"image_shape": np.array(self._image_shape)}
            self._save_reference(reference.to_arrays() | arrays | shape)

    def _find_cause(
        self, observation: _Observation, weights: Floats, predict: Predict | None, *, was_lost: bool
    ) -> str | None:
        """Return why the zone with the cell `weights` cannot be counted, or None if it can."""
        assert self._reference
        if not (region := observation.is_suspect & (weights > 0)).any():
            return None
        missing = (self._expected_density - observation.density) * weights
        # People who have left the region but are counted elsewhere in the zone are not lost.
        lost_count = min(1.5 * float(missing[region].sum()), float(missing.sum()))
        expected_count = float(np.vdot(self._expected_density, weights))
        min_lost_count = max(_MIN_LOST_COUNT, _MIN_LOST_FRACTION * expected_count)
        has_dropped = lost_count >= min_lost_count * (0.5 if was_lost else 1)
        # A crowd that arrives adds fine detail as noise does, so noise counts only without people.
        is_impaired = region & (
            (observation.comparison.gain < _SUSPECT_GAIN) | ~observation.is_occupied
        )
        area_fraction = weights[is_impaired].sum() / weights.sum()
        if area_fraction < (_MIN_AREA_AFTER_DROP if has_dropped else _MIN_AREA) and (
            not has_dropped or lost_count < _MASS_LOSS_COUNT
        ):
            return None
        # People who leave uncover floor that may be plain. Only edges that should still be there,
        # in cells seen before in the same state, show whether visibility is lost.
        has_edge = observation.comparison.has_edge[:TEXTURE_BAND].sum(axis=0) >= 2
        landmarks = observation.is_comparable & has_edge & (weights > 0.5)
        weakened_count = int((landmarks & region).sum())
        is_measurable = weakened_count >= _MIN_LANDMARK_CELLS
        sample = region & landmarks if is_measurable else region
        degradation = Degradation.estimate_in_region(
            observation.detail, observation.comparison, sample
        )
        is_mass_loss = lost_count >= max(_MASS_LOSS_COUNT, 2 * min_lost_count)
        is_drastic = degradation.is_opaque or degradation.is_clipped
        if degradation.is_mild:
            is_plausible = False
        elif observation.is_suspect.mean() >= _GLOBAL_FRACTION:
            is_plausible = True
        elif not is_measurable:
            is_strong = is_drastic or degradation.is_blurred
            has_few_landmarks = landmarks.sum() < _MIN_LANDMARK_CELLS
            is_plausible = has_few_landmarks and is_strong and (was_lost or is_mass_loss)
        elif weakened_count < _MIN_LANDMARK_FRACTION * landmarks.sum():
            is_plausible = is_mass_loss and degradation.fine_gain < _SEVERE_GAIN
            is_plausible = is_plausible and weakened_count >= 3 * _MIN_LANDMARK_CELLS
        else:
            # A vehicle that leaves also removes edges, but uncovers a different structure.
            correlation = self._reference.correlate_structure(
                observation.detail, observation.is_occupied, region
            )
            is_plausible = is_drastic or correlation >= _SAME_STRUCTURE_CORRELATION
            is_plausible |= is_mass_loss and degradation.fine_gain < _SEVERE_GAIN
        # Neither people who leave nor a vehicle add blocking or heavy noise.
        has_artifacts = degradation.is_blocky or degradation.noise_levels >= _HEAVY_NOISE_LEVELS
        if not is_plausible and not (is_mass_loss and is_measurable and has_artifacts):
            return None
        # Near the model's limit, a small error in the simulation would hide a real loss.
        is_all_blurred = degradation.is_blurred and area_fraction >= _GLOBAL_FRACTION
        is_severe = is_all_blurred or degradation.fine_gain < _SEVERE_GAIN
        # In a sparse zone no drop is measurable, so a near-total loss of it needs none.
        is_blind = area_fraction >= _GLOBAL_FRACTION and (
            degradation.is_clipped or degradation.fine_gain < _SEVERE_GAIN
        )
        if is_blind or (has_dropped and (is_severe or not degradation.can_be_simulated)):
            is_lost = True
        elif (retention := self._measure_retention(degradation, predict)) is None:
            is_lost = degradation.fine_gain < _SEVERE_GAIN
        else:
            is_lost = retention < (_MIN_RETENTION_AFTER_DROP if has_dropped else _MIN_RETENTION)
        return degradation.describe_cause() if is_lost else None

    def _measure_retention(self, degradation: Degradation, predict: Predict | None) -> float | None:
        """Return the fraction of the probe image's people that survive `degradation`, if known."""
        if not predict or self._probe_image is None:
            return None
        if degradation not in self._retentions:
            count = predict(degradation.apply_to_image(self._probe_image)).count
            # One person is added to both, since a small count varies by that much anyway.
            self._retentions[degradation] = (count + 1) / (self._probe_count + 1)
        return self._retentions[degradation]

    def _update_probe_image(self, image: Image, count: float) -> None:
        decay = 0.5 ** ((self._checked_s - self._probe_s) / _PROBE_HALF_LIFE_S)
        if count >= max(_MIN_PROBE_COUNT, 1.1 * decay * self._probe_count):
            self._probe_image, self._probe_count, self._probe_s = image, count, self._checked_s
            self._retentions.clear()

    def _reset_reference(
        self, image: Image, detail: Detail, density: Floats, is_occupied: Mask
    ) -> None:
        self._reference = DetailReference.from_detail(detail, is_occupied)
        self._saved_s = -math.inf
        self._expected_density, self._was_occupied = density.copy(), is_occupied
        self._is_held = np.zeros_like(is_occupied)
        self._probe_image, self._probe_count, self._image_shape = None, 0.0, image.shape
        self._update_probe_image(image, float(density.sum()))


def _is_without_edges(detail: Detail) -> bool:
    """Return whether even the strongest edges are too faint or too soft for any usable view."""
    coarse, *fine = np.quantile(detail.energy[:3], 0.9, axis=(1, 2)).tolist()
    return bool(min(fine) < max(_MIN_PEAK_ENERGY, _MIN_PEAK_SHARPNESS * coarse))


def _find_occupied_cells(density: Floats, prediction: Prediction) -> Mask:
    """Return the cells of `density`'s grid that show a head, the body below it, or a box."""
    has_head = (density > 0.05).view(np.uint8)
    cells = cv2.dilate(has_head, np.ones((5, 3), np.uint8), anchor=(1, 3))
    scale = np.tile(np.divide(density.shape[::-1], prediction.frame_wh), 2)
    for left, top, right, bottom in (prediction.detections.boxes_xyxy * scale).astype(int).tolist():
        cells[top : bottom + 1, left : right + 1] = 1
    return np.asarray(cells, bool)
