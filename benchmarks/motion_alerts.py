"""Detection delay and false alarms of the motion alerts.

Run `python -m benchmarks.motion_alerts vtest.avi gt.txt --images part_B/test_data`. Counterflow is
measured on PETS09-S2L1 against its labelled tracks. The dense crowds are stills that are moved and
warped, under a calibration that puts 5 people per m² in the densest spot.
"""

from collections import defaultdict
from itertools import groupby

import cv2
import numpy as np

from benchmarks import motion_clips as clips
from benchmarks.zone_motion import ZONES, list_true_steps
from edge_agent.analytics.motion import MIN_WALKING_SPEED
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.zones import ZoneMeter
from tests.helpers.scenes import add_noise

PETS_HOLD_S = 2
DENSE_ALERTS = {
    "density": [],
    "direction": [[0, 0.5], [1, 0.5]],
    "stoppage_density": 3,
    "pressure": 0.02,
}


def list_alert_spans(replay, end_s):
    times_s = [time_s for time_s, _ in replay.alerts]
    return list(zip(times_s[::2], [*times_s[1::2], end_s], strict=False))


def count_true_counterflow(tracks, direction_xy, frame_count):
    """Return, for each frame, the labelled people who walk against `direction_xy`."""
    frames, speeds, *step = list_true_steps(tracks, ZONES["all"]).T
    is_opposed = np.dot(direction_xy, step) < -0.5 * np.hypot(*step)
    return np.bincount(frames.astype(int), is_opposed & (speeds > MIN_WALKING_SPEED), frame_count)


def report_pets(name, clip, tracks):
    """An episode has enough labelled people for twice the hold time. A false alarm has too few."""
    delays_s, episode_count, alert_count, false_count = [], 0, 0, 0
    for direction in clips.DIRECTIONS.values():
        truth = (
            count_true_counterflow(tracks, direction, len(clip)) if tracks else np.zeros(len(clip))
        )
        for threshold in (1, 2, 3):
            arrow = [(0.5, 0.5), tuple(0.5 + 0.2 * np.array(direction))]
            alerts = {
                "density": [],
                "direction": arrow,
                "counterflow": threshold,
                "hold_s": PETS_HOLD_S,
            }
            zones = {"all": {"points": ZONES["all"], "alerts": alerts}}
            replay = clips.Replay(
                clip, zones=zones, calibration=clips.PETS_CALIBRATION, alerts={"density": []}
            )
            spans, start_s = list_alert_spans(replay, np.inf), 0
            for is_episode, frames in groupby(truth >= threshold):
                end_s = start_s + len(list(frames)) / clips.FPS
                if is_episode and end_s - start_s >= 2 * PETS_HOLD_S:
                    episode_count += 1
                    delays_s += [a - start_s for a, b in spans if a <= end_s and b > start_s][:1]
                start_s = end_s
            for time_s, _ in spans:
                end = round(time_s * clips.FPS)
                alert_count += 1
                false_count += (
                    truth[max(end - PETS_HOLD_S * clips.FPS, 0) : end + 1].max() < threshold
                )
    delay_text = f", median delay {np.median(np.maximum(delays_s, 0)):.1f} s" if delays_s else ""
    print(
        f"PETS09 {name}: {len(delays_s)} of {episode_count} episodes{delay_text}; "
        f"{false_count} of {alert_count} alerts false"
    )


def choose_calibration(density):
    """Return the overhead calibration at which the densest spot is nearest to 5 per m²."""

    def build_calibration(width_m):
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        return {
            "points": corners.tolist(),
            "ground_m": (corners * (width_m, 0.75 * width_m)).tolist(),
            "frame_size": clips.SIZE_WH,
            "camera_height_m": width_m,
            "head_height_m": 0,
        }

    def compute_error(calibration):
        meter = ZoneMeter(SceneSettings(calibration=calibration), density.shape)
        return abs(meter.measure(density)[""].peak_density - 5)

    return min(map(build_calibration, range(10, 62, 2)), key=compute_error)


def report_dense(args):
    labelled = clips.load_labelled_images(args.images, 100)
    images = [image for image, heads in labelled if len(heads) >= 200][:6]
    delays_s = defaultdict(list)

    def build_loop(frames, duration_s):
        """Play `frames` in a loop at half of `FPS`, which is all that the flow uses."""
        pairs = clips.predict_clip(frames, args.cache)
        return [pairs[index // 2 % len(pairs)] for index in range(duration_s * clips.FPS)]

    for image in images:
        calibration = choose_calibration(clips.load_model().predict(image).density)
        px_per_m = clips.SIZE_WH[0] / calibration["camera_height_m"]
        offsets_px = np.linspace(0, 1024, round(1024 / (0.2 * px_per_m)), endpoint=False)  # 1 m/s
        walking = [clips.shift_image(image, (x, 0), cv2.BORDER_WRAP) for x in offsets_px]
        lead_in = clips.predict_clip(walking, args.cache)
        lead_in = [pair for pair in lead_in for _ in range(2)]
        endings = {
            "forward": build_loop(walking, 60),
            "reversed": build_loop([walking[0], *walking[:0:-1]], 20),
            "held, swaying 2 cm": build_loop(clips.build_sway(image, 0.02 * px_per_m, 10), 20),
            "surging 25 cm": build_loop(clips.build_sway(image, 0.25 * px_per_m, 20), 20),
        }
        for name, ending in endings.items():
            replay = clips.Replay(lead_in + ending, 2, calibration=calibration, alerts=DENSE_ALERTS)
            starts = {e.measure: t for t, e in reversed(replay.alerts) if e.state == "start"}
            for measure in ("counterflow", "stoppage", "pressure"):
                delays_s[name, measure] += (
                    [starts[measure] - len(lead_in) / clips.FPS] if measure in starts else []
                )
    for (name, measure), values in delays_s.items():
        delay_text = f", after {min(values):.1f} to {max(values):.1f} s" if values else ""
        print(f"dense, {name}: {measure} in {len(values)} of {len(images)}{delay_text}")


if __name__ == "__main__":
    arguments = clips.build_parser(__doc__).parse_args()
    pets = clips.load_video(arguments.video, arguments.cache)
    pets_tracks = clips.load_tracks(arguments.tracks)
    report_pets("forward", pets, pets_tracks)
    reversed_tracks = [(len(pets) - 1 - frames[::-1], feet[::-1]) for frames, feet in pets_tracks]
    report_pets("reversed", pets[::-1], reversed_tracks)
    held = clips.predict_clip(
        [add_noise(pets[200][0], seed) for seed in range(21)], arguments.cache
    )
    report_pets("held", held * 15, [])
    if arguments.images:
        report_dense(arguments)
