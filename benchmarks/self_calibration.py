"""The error in zone area of the floor that is estimated from people.

Run `python -m benchmarks.self_calibration vtest.avi gt.txt`. The simulated cameras get the
detector's real box errors and misses, taken track by track from PETS09-S2L1.
"""

import numpy as np

from benchmarks import motion_clips as clips
from benchmarks.zone_motion import ZONES
from edge_agent.analytics.self_calibration import evaluate_walks
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.walks import WalkCollector
from tests.helpers.pinhole import SIZE_WH, Pinhole
from tests.helpers.walkers import FPS, compute_area_m2, simulate_boxes

CAMERAS = [Pinhole(3, 20), Pinhole(4, 35, 650), Pinhole(6, 40), Pinhole(10, 25, 1800)]
CAMERAS += [Pinhole(12, 55), Pinhole(15, 30, 2500)]
HEADINGS = {"any": None, "along": [np.pi / 2, -np.pi / 2], "across": [0, np.pi]}


def measure_box_errors(clip, tracks_path):
    """Return (T, 4) errors in box heights at `FPS`, person by person, with NaN for a miss."""
    rows, errors = np.loadtxt(tracks_path, delimiter=","), []
    rows = rows[
        (rows[:, 6] > 0) & (rows[:, 0] % (clips.FPS // FPS) == 0) & (rows[:, 0] <= len(clip))
    ]
    for frame, _, left, top, width, height in rows[np.lexsort(rows[:, :2].T), :6]:
        boxes = clip[int(frame) - 1][1].detections.boxes_xyxy
        offsets = (boxes - (left, top, left + width, top + height)) / height
        matches = offsets[np.abs(offsets).max(axis=1) < 0.35]
        errors.append(min(matches, key=np.linalg.norm, default=np.full(4, np.nan)))
    return np.array(errors)


def evaluate_boxes(frames, frame_wh, fps):
    collector = WalkCollector()
    walks = [
        w for i, boxes in enumerate(frames) for w in collector.add_boxes(boxes, frame_wh, i / fps)
    ]
    return evaluate_walks(walks, frame_wh)


def report_pets(clip):
    frames = [prediction.detections.boxes_xyxy for _, prediction in clip]
    progress = evaluate_boxes(frames, clips.PETS_WH, clips.FPS)
    print(f"PETS09: {progress.message}")
    if estimate := progress.estimate:
        floor = estimate.calibration.fit_floor()
        reference = SceneSettings(calibration=clips.PETS_CALIBRATION).floor
        print(
            f"  camera {floor.camera_height_m} m up (published: 7.07), "
            f"sigma {estimate.area_sigma:.0%}"
        )
        for name, points in ZONES.items():
            error = compute_area_m2(floor, points) / compute_area_m2(reference, points) - 1
            print(f"  area of {name}: {error:+.0%}")


def report_simulation(box_errors, seeds):
    print(
        f"box errors, in heights: {np.nanmean(box_errors, 0).round(3)} "
        f"± {np.nanstd(box_errors, 0).round(3)}"
    )
    for name, headings in HEADINGS.items():
        for camera in CAMERAS:
            zone, errors = camera.see(camera.square(3)), []
            height_errors = []
            for seed in seeds:
                frames = simulate_boxes(
                    camera, 120, seed=seed, headings=headings, box_errors=box_errors
                )
                if offer := evaluate_boxes(frames, SIZE_WH, FPS).offer:
                    errors.append(compute_area_m2(offer.calibration.fit_floor(), zone) / 9 - 1)
                    height_errors.append(offer.calibration.camera_height_m / camera.height_m - 1)
            summary = (
                f", mean {np.mean(errors):+.0%}, worst {max(errors, key=abs):+.0%}"
                if errors
                else ""
            )
            print(f"{camera}, heading {name}: offered {len(errors)} of {len(seeds)}{summary}")
            print("  errors of the camera's height:", *(f"{error:+.0%}" for error in height_errors))


if __name__ == "__main__":
    parser = clips.build_parser(__doc__)
    parser.add_argument("--frames", type=int, help="use only the first N frames")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(200, 210))
    args = parser.parse_args()
    pets_clip = clips.load_video(args.video, args.cache)[: args.frames]
    report_pets(pets_clip)
    report_simulation(measure_box_errors(pets_clip, args.tracks), args.seeds)
