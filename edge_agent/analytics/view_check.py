"""The faults under which a frame can be shown, but some of its counts cannot be trusted."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from edge_agent.analytics.rotation import Predict, RotationMonitor
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.visibility import VisibilityMonitor
from edge_agent.capture.frame import Fault
from edge_agent.common.array_file import ArrayFile
from edge_agent.common.arrays import Floats, Image
from edge_agent.engines.prediction import Prediction


@dataclass(frozen=True)
class ViewFault:
    fault: Fault
    clear_zones: frozenset[str] = frozenset()
    """The ids of the zones that are still counted."""


class ViewCheck:
    """Use it from one thread. `is_confirmed`: the operator has accepted the present view.

    `reference_file` keeps the reference for visibility across restarts.
    """

    def __init__(
        self, reference_file: ArrayFile | None = None, *, is_confirmed: bool = False
    ) -> None:
        self._reference_file, self._is_confirmed = reference_file, is_confirmed
        self._rotation: RotationMonitor | None = None
        self._visibility = VisibilityMonitor()
        self._view_key: object = None

    def _reset_monitors(self, view_key: object) -> None:
        is_confirmed, self._is_confirmed = self._is_confirmed, False
        stored_reference = save_reference = None
        if self._reference_file:
            # Hashed, since the source may hold a password.
            digest = hashlib.sha256(repr(view_key).encode()).hexdigest()
            stored_reference = self._reference_file.take_arrays(digest)
            save_reference = partial(self._reference_file.save_arrays, digest)
        self._view_key, self._rotation = view_key, None if is_confirmed else RotationMonitor()
        self._visibility = VisibilityMonitor(
            None if is_confirmed else stored_reference,
            save_reference,
            is_view_confirmed=is_confirmed,
        )

    def detect_fault(
        self,
        image: Image,
        scene: SceneSettings,
        prediction: Prediction,
        zone_weights: Mapping[str, Floats],
        predict: Predict | None,
        now_s: float,
    ) -> ViewFault | None:
        """Check `image`, which has the privacy masks of `scene` applied."""
        # A camera's settings are one table, which also holds the keys of its source.
        rotate = getattr(scene, "rotate", 0) or 0
        masks = [mask.points for mask in scene.masks.values() if mask.kind == "privacy"]
        view_key = getattr(scene, "source", None), rotate, masks
        if view_key != self._view_key:
            self._reset_monitors(view_key)
        loss = self._visibility.detect_loss(image, prediction, zone_weights, predict, now_s)
        if (
            self._rotation
            and predict
            and (degrees := self._rotation.detect_rotation(image, prediction, predict, now_s))
        ):
            message = (
                "the picture is not upright, so most people are missed; "
                f"set rotate = {(rotate + degrees) % 360} for this camera"
            )
            return ViewFault(Fault("rotated", message))
        if not loss:
            return None
        clear_zones = frozenset(zone_weights) - loss.zones
        labels = [zone.label or name for name, zone in scene.zones.items() if name in loss.zones]
        location = f" over {', '.join(labels)}" if clear_zones and labels else ""
        message = (
            f"the picture {loss.cause}{location}, so people are missed; "
            "check the lens, the focus and the lighting, and look for smoke or an obstruction"
        )
        return ViewFault(Fault("degraded", message), clear_zones)
