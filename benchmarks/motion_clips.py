"""Real and synthetic clips with their predictions, for the motion benchmarks."""

import argparse
import hashlib
import pickle
import tempfile
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from scipy.io import loadmat

from edge_agent import CrowdModel
from edge_agent.analytics.alerts import AlertMonitor
from edge_agent.analytics.camera_motion import CameraMotion
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.state import FrameResult
from edge_agent.analytics.zones import ZoneMeter
from edge_agent.capture.video import read_video

SIZE_WH = (1024, 768)
PETS_WH = (768, 576)
PETS_CALIBRATION = {
    "points": [[0.15, 0.4], [0.85, 0.4], [0.85, 0.85], [0.15, 0.85]],
    "ground_m": [[0, 0], [5.3, -12.4], [-7.5, -17], [-10.9, -10.7]],
    "frame_size": PETS_WH,
}
"""From the camera parameters that PETS 2009 publishes for view 1."""
FPS = 10
DIRECTIONS = {"right": (1, 0), "down": (0, 1), "left": (-1, 0), "up": (0, -1)}
_MARGIN_PX = 160
load_model = cache(CrowdModel.load)


class Replay:
    """A clip run through the daemon's motion analytics and alerts, keeping one frame in `every`."""

    def __init__(self, clip, every=1, **scene_values):
        scene = SceneSettings.model_validate(scene_values)
        meter = ZoneMeter(scene, clip[0][1].density.shape)
        motion, alerts = CameraMotion(), AlertMonitor("camera")
        motion.apply_settings(scene)
        alerts.apply_settings(scene)
        self.zones, self.alerts = [], []
        for index, (image, prediction) in list(enumerate(clip))[::every]:
            result = FrameResult(image, prediction, meter.measure(prediction.density), 0)
            result = motion.add_frame(result, meter.zone_weights, index / FPS, has_moved=False)
            self.zones.append(result.zones)
            self.alerts += [(index / FPS, e) for e in alerts.update(result.zones, index / FPS)]
        self.totals = motion.lines.totals


def build_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("video", type=Path, help="PETS09-S2L1: vtest.avi from Debian's opencv-doc")
    parser.add_argument("tracks", type=Path, help="its gt.txt from MOTChallenge")
    parser.add_argument("--images", type=Path, help="a split of ShanghaiTech B, such as test_data")
    parser.add_argument("--image-count", type=int, default=24)
    parser.add_argument(
        "--cache", type=Path, default=Path(tempfile.mkdtemp()), help="for predictions"
    )
    return parser


def predict_clip(images, cache_directory):
    """Return (image, prediction) pairs. Empty `cache_directory` when the weights change."""
    digest = hashlib.sha256(b"".join(image[::16, ::16].tobytes() for image in images))
    path = cache_directory / f"{digest.hexdigest()[:16]}.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps([load_model().predict(image) for image in images]))
    return list(zip(images, pickle.loads(path.read_bytes()), strict=True))


def load_video(path, cache_directory):
    return predict_clip([frame.image for frame in read_video(path)], cache_directory)


def load_tracks(path, frame_count=None):
    """Return each labelled person's frame indices and normalized feet."""
    rows = np.loadtxt(path, delimiter=",")
    rows = rows[(rows[:, 6] > 0) & (rows[:, 0] <= (frame_count or np.inf))]
    people = [rows[rows[:, 1] == person] for person in np.unique(rows[:, 1])]
    return [(p[:, 0].astype(int) - 1, (p[:, 2:4] + p[:, 4:6] * (0.5, 1)) / PETS_WH) for p in people]


def load_labelled_images(directory, image_count):
    """Yield evenly spaced images of a ShanghaiTech split, with their (N, 2) heads in pixels."""
    total = len(list((directory / "images").glob("*.jpg")))
    for number in ((np.arange(image_count) + 0.75) * total / image_count).astype(int) + 1:
        labels = loadmat(next(directory.glob(f"ground?truth/GT_IMG_{number}.mat")))
        image = cv2.imread(str(directory / f"images/IMG_{number}.jpg"))
        yield image, labels["image_info"][0, 0][0, 0][0]


def shift_image(image, offset_xy, border=cv2.BORDER_CONSTANT):
    matrix = np.array([[1, 0, offset_xy[0]], [0, 1, offset_xy[1]]], np.float32)
    return cv2.warpAffine(image, matrix, SIZE_WH, borderMode=border, borderValue=(128,) * 3)


def build_slide(image, direction_xy, step_px):
    """Return frames in which all of `image` passes the middle of the frame."""
    extent_px = abs(np.dot(direction_xy, SIZE_WH)) / 2 + _MARGIN_PX
    offsets_px = np.arange(-extent_px, extent_px, step_px)
    return [shift_image(image, offset * np.array(direction_xy)) for offset in offsets_px]


def build_opposing_slide(image, lane_px, step_px):
    """Return frames whose horizontal lanes move right and left in turn, starting with right."""
    is_rightward = (np.arange(SIZE_WH[1]) // lane_px % 2 == 0)[:, None, None]
    slides = (build_slide(image, (sign, 0), step_px) for sign in (1, -1))
    return [np.where(is_rightward, right, left) for right, left in zip(*slides, strict=True)]


def build_sway(image, amplitude_px, frame_count=20):
    """Return one period in which parts of `image` circle out of phase, as a standing crowd does."""
    x, y = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in SIZE_WH))
    phases = (x / 150 + y / 100 + 2 * np.pi * index / frame_count for index in range(frame_count))
    return [
        cv2.remap(
            image,
            x + amplitude_px * np.sin(phase),
            y + amplitude_px / 3 * np.cos(phase),
            cv2.INTER_LINEAR,
            borderMode=cv2.BORDER_REFLECT,
        )
        for phase in phases
    ]
