"""Line counts on PETS09-S2L1, and on labelled ShanghaiTech B images that slide or sway.

Run `python -m benchmarks.line_counts vtest.avi gt.txt --images part_B/test_data`. The lines on
PETS09 are an even grid, chosen without looking at results.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np

from benchmarks import motion_clips as clips
from edge_agent.analytics.polygons import compute_cross_product
from edge_agent.engines.prediction import Detections

LINES = {f"x{x}": ((x / 100, 1), (x / 100, 0)) for x in (20, 35, 50, 65, 80)} | {
    f"y{y}": ((0, y / 100), (1, y / 100)) for y in (45, 60, 75)
}
STEPS_PX = (8, 12, 16)


def count_true_crossings(tracks):
    """Count every change of side by a labelled person's feet, without any smoothing."""
    totals = Counter()
    for _, feet in tracks:
        for name, line in LINES.items():
            sides = [side for side, _ in groupby(compute_cross_product(*line, p) > 0 for p in feet)]
            totals.update((name, "in" if right else "out") for _, right in pairwise(sides))
    return totals


def count_middle_line(clip, direction_xy, every=1):
    """Return the totals along and against `direction_xy`, on a line through the middle."""
    x, y = direction_xy
    line = {"points": [((1 - y) / 2, (1 + x) / 2), ((1 + y) / 2, (1 - x) / 2)]}
    totals = clips.Replay(clip, every, lines={"middle": line}).totals
    return totals["middle", "in"], totals["middle", "out"]


def report_pets(args):
    truth = count_true_crossings(clips.load_tracks(args.tracks))
    clip = clips.load_video(args.video, args.cache)
    boxless = [(image, replace(p, detections=Detections.empty())) for image, p in clip]
    lines = {name: {"points": line} for name, line in LINES.items()}
    runs = [("PETS09", clip, every, None) for every in args.every]
    for title, frames, every, floor in [
        *runs,
        ("Without boxes", boxless, 1, clips.PETS_CALIBRATION),
    ]:
        counted = clips.Replay(frames, every, lines=lines, calibration=floor).totals
        error = sum(abs(counted[key] - truth[key]) for key in truth | counted) / truth.total()
        print(
            f"{title} at {clips.FPS / every:.1f} frames a second: {counted.total()} of "
            f"{truth.total()}; errors summed over lines and directions: {error:.1%}"
        )


def report_images(args):
    errors = defaultdict(list)
    for index, (image, heads) in enumerate(
        clips.load_labelled_images(args.images, args.image_count)
    ):
        name, direction = list(clips.DIRECTIONS.items())[index % 4]
        step_px = STEPS_PX[index % 3]
        errors["the still image's count"].append(
            clips.load_model().predict(image).count / len(heads) - 1
        )
        clip = clips.predict_clip(clips.build_slide(image, direction, step_px), args.cache)
        for every in args.every:
            along, against = count_middle_line(clip, direction, every)
            error = (abs(along - len(heads)) + against) / len(heads)
            errors[f"slides at {clips.FPS / every:.1f} frames a second"].append(error)
            if every == 1:
                errors[f"slides {name}"].append(error)
        if index % 3:
            continue
        for lane_px in (384, 96):
            clip = clips.predict_clip(clips.build_opposing_slide(image, lane_px, 12), args.cache)
            rightward = np.count_nonzero(heads[:, 1] // lane_px % 2 == 0)
            misses = np.subtract(
                count_middle_line(clip, (1, 0)), (rightward, len(heads) - rightward)
            )
            errors[f"opposing lanes of {lane_px} px"].append(np.abs(misses).sum() / len(heads))
        for amplitude_px in (6, 12):
            minute = clips.predict_clip(clips.build_sway(image, amplitude_px), args.cache) * 30
            errors[f"a minute's sway of {amplitude_px} px"] += [
                sum(count_middle_line(minute, axis)) / len(heads) for axis in ((1, 0), (0, 1))
            ]
    for name, values in sorted(errors.items()):
        sizes = np.abs(values)
        print(f"{name}: mean error {sizes.mean():.1%}, worst {sizes.max():.1%}, {len(sizes)} runs")


if __name__ == "__main__":
    parser = clips.build_parser(__doc__)
    parser.add_argument("--every", type=int, nargs="+", default=[1], help="keep one frame in N")
    arguments = parser.parse_args()
    report_pets(arguments)
    if arguments.images:
        report_images(arguments)
