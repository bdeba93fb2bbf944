"""Keep each calibrated camera's landmarks, so that a move is noticed across a restart."""

import hashlib
from pathlib import Path

import numpy as np

from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.viewpoint import Landmarks, ViewpointMonitor
from edge_agent.common.array_file import ArrayFile


def compute_calibration_digest(scene: SceneSettings) -> str | None:
    """Identify the measurements that a camera move invalidates. None if there are none."""
    # Redrawing one zone says nothing about the others, so it does not confirm the view.
    measured: object = any(zone.area_m2 for zone in scene.zones.values())
    if scene.calibration:
        measured = scene.calibration.points, scene.calibration.frame_size
    return hashlib.sha256(repr(measured).encode()).hexdigest() if measured else None


def create_viewpoint_monitor(
    path: Path, scene: SceneSettings, *, reset_reference: bool
) -> ViewpointMonitor | None:
    """Return None for an uncalibrated `scene`. `reset_reference` ignores the file at `path`."""
    if not (digest := compute_calibration_digest(scene)):
        return None

    file = ArrayFile(path, discard_stored=reset_reference)

    def save_landmarks(view: Landmarks) -> None:
        arrays = vars(view) | {"aspect": np.array([view.aspect])}
        file.save_arrays(digest, {name: a for name, a in arrays.items() if a is not None})

    reference = None
    if arrays := file.take_arrays(digest):
        aspect, orientations = float(arrays["aspect"][0]), arrays.get("orientations")
        reference = Landmarks(arrays["points"], arrays["descriptors"], aspect, orientations)
    return ViewpointMonitor(reference, save_landmarks)
