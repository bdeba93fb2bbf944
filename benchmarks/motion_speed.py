"""The CPU time that motion, lines and self-calibration add to a 1024x768 frame, on one core.

Run `python -m benchmarks.motion_speed vtest.avi gt.txt --images part_B/test_data`. The network runs
before every frame, as in the daemon, so the caches are cold. The fit of the floor, which runs on
its own thread, is timed separately.
"""

import time

import cv2
import numpy as np

from benchmarks import motion_clips as clips
from edge_agent import CrowdModel
from edge_agent.analytics.alerts import AlertMonitor
from edge_agent.analytics.camera_motion import CameraMotion
from edge_agent.analytics.self_calibration import (
    FIT_INTERVAL_S,
    MAX_WALKS,
    SelfCalibration,
    evaluate_walks,
)
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.state import FrameResult
from edge_agent.analytics.walks import WalkCollector
from edge_agent.analytics.zones import ZoneMeter
from edge_agent.capture.video import read_video
from tests.helpers.pinhole import Pinhole
from tests.helpers.walkers import FPS, simulate_boxes

FRAME_COUNT = 150
ALERTS = {"density": [], "direction": [[0, 0.5], [1, 0.5]], "stoppage_density": 3, "pressure": 0.02}
SCENES = {
    "nothing": {"self_calibration": False},
    "self-calibration alone": {},
    "the same, a line, and three zones with every alert": {
        "calibration": clips.PETS_CALIBRATION,
        "alerts": {"density": []},
        "zones": {
            str(i): {"points": [[x, 0], [x + 0.3, 0], [x + 0.3, 1], [x, 1]], "alerts": ALERTS}
            for i, x in enumerate((0, 0.35, 0.7))
        },
        "lines": {"middle": {"points": [[0.5, 1], [0.5, 0]]}},
    },
}


def measure_frames(model, images, scene):
    """Return the mean CPU time of a frame in milliseconds: of the network, and of the motion."""
    motion, alerts, meter, times_s = CameraMotion(), AlertMonitor("camera"), None, []
    pending_fits = []
    calibration = SelfCalibration(run_in_background=pending_fits.append)
    motion.apply_settings(scene)
    alerts.apply_settings(scene)
    for index, image in enumerate(images):
        start_s = time.thread_time()
        prediction = model.predict(image)
        network_s = time.thread_time() - start_s
        meter = meter or ZoneMeter(scene, prediction.density.shape)
        result = FrameResult(image, prediction, meter.measure(prediction.density), 0)
        start_s = time.thread_time()
        result = motion.add_frame(result, meter.zone_weights, index / clips.FPS, has_moved=False)
        if scene.self_calibration:
            calibration.add_frame(prediction, index / clips.FPS, index / clips.FPS)
        alerts.update(result.zones, index / clips.FPS)
        times_s.append((network_s, time.thread_time() - start_s))
        while pending_fits:
            pending_fits.pop()()
    return 1000 * np.mean(times_s[2:], axis=0)


def measure_fit():
    """Return the CPU time in milliseconds of one update: a check of the view, and a new fit."""
    collector, frames = WalkCollector(), enumerate(simulate_boxes(Pinhole(6, 40), 300))
    walks = [w for i, boxes in frames for w in collector.add_boxes(boxes, clips.SIZE_WH, i / FPS)]
    start_s = time.thread_time()
    for _ in range(2):
        evaluate_walks(walks[:MAX_WALKS], clips.SIZE_WH)
    return 1000 * (time.thread_time() - start_s)


if __name__ == "__main__":
    args = clips.build_parser(__doc__).parse_args()
    cv2.setNumThreads(1)
    model = CrowdModel.load(threads=1)
    frames = zip(range(FRAME_COUNT), read_video(args.video), strict=False)
    inputs = {"PETS09": [cv2.resize(frame.image, clips.SIZE_WH) for _, frame in frames]}
    if args.images:
        labelled = sorted(clips.load_labelled_images(args.images, 9), key=lambda p: len(p[1]))
        for image, heads in (labelled[4], labelled[-1]):
            inputs[f"{len(heads)} people"] = [np.roll(image, 8 * i, 1) for i in range(FRAME_COUNT)]
    for input_name, images in inputs.items():
        for scene_name, values in SCENES.items():
            network_ms, motion_ms = measure_frames(model, images, SceneSettings(**values))
            print(f"{input_name}, {scene_name}: {motion_ms:.2f} ms beside {network_ms:.1f} ms")
    print(f"fitting the floor: {measure_fit():.0f} ms, at most every {FIT_INTERVAL_S:.0f} s")
