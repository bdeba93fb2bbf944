"""Zone speed, direction and flow against the labelled tracks of PETS09-S2L1.

Run `python -m benchmarks.zone_motion vtest.avi gt.txt`. Both sides take the video's 10 frames a
second. The reference speed is each labelled person's displacement over one second.
"""

import numpy as np

from benchmarks import motion_clips as clips
from edge_agent.analytics.polygons import find_points_inside
from edge_agent.analytics.settings import SceneSettings

ZONES = {
    "west": [[0, 0.33], [0.33, 0.37], [0.53, 0.36], [0.53, 0.6], [0.28, 0.48], [0, 0.42]],
    "junction": [[0.53, 0.36], [0.7, 0.32], [0.9, 0.33], [1, 0.51], [1, 0.86], [0.53, 0.6]],
    "all": [[0, 0.3], [1, 0.3], [1, 1], [0, 1]],
}


def list_true_steps(tracks, zone):
    """Return rows of frame index, speed in m/s, and image displacement in x and y."""
    floor, rows = SceneSettings(calibration=clips.PETS_CALIBRATION).floor, []
    for frames, feet in tracks:
        ground = np.stack(floor.project_feet_to_floor(*feet.T), axis=1)
        speeds = np.hypot(*(ground[clips.FPS :] - ground[: -clips.FPS]).T)
        steps = (feet[clips.FPS :] - feet[: -clips.FPS]) * clips.PETS_WH
        is_inside = find_points_inside(zone, *feet[clips.FPS :].T)
        rows.append(np.column_stack([frames[clips.FPS :], speeds, steps])[is_inside])
    return np.vstack(rows)


def count_visits(tracks, zone):
    is_inside = [find_points_inside(zone, *feet.T).astype(int) for _, feet in tracks]
    return sum(np.count_nonzero(np.diff(inside, prepend=0) > 0) for inside in is_inside)


def report_zone(name, motions, tracks):
    steps, pairs, angle_errors = list_true_steps(tracks, ZONES[name]), [], []
    for index, motion in motions:
        people = steps[steps[:, 0] == index]
        if len(people) and motion and motion.speed is not None:
            pairs.append((motion.speed, people[:, 1].mean()))
            if motion.direction is not None:
                x, y = people[:, 2:].sum(axis=0)
                angle_errors.append(
                    (motion.direction - np.degrees(np.arctan2(x, -y)) + 180) % 360 - 180
                )
    measured, true = np.transpose(pairs)
    flow = np.mean([motion.flow for _, motion in motions if motion])
    true_flow = count_visits(tracks, ZONES[name]) * 60 * clips.FPS / motions[-1][0]
    print(
        f"  {name}: speed {measured.mean():.2f} against {true.mean():.2f} m/s "
        f"({measured.mean() / true.mean() - 1:+.0%}), median error of one reading "
        f"{np.median(np.abs(measured / true - 1)):.0%}, of its direction "
        f"{np.median(np.abs(angle_errors)):.0f}°; "
        f"flow {flow:.1f} against {true_flow:.1f} entries a minute"
    )


if __name__ == "__main__":
    parser = clips.build_parser(__doc__)
    parser.add_argument("--every", type=int, nargs="+", default=[1], help="keep one frame in N")
    parser.add_argument("--frames", type=int, help="use only the first N frames")
    args = parser.parse_args()
    clip = clips.load_video(args.video, args.cache)[: args.frames]
    zones = {name: {"points": points} for name, points in ZONES.items()}
    for every in args.every:
        replay = clips.Replay(clip, every, zones=zones, calibration=clips.PETS_CALIBRATION)
        print(f"{clips.FPS / every:.1f} frames a second")
        for name in ZONES:
            motions = [(i * every, frame[name].motion) for i, frame in enumerate(replay.zones)]
            report_zone(name, motions, clips.load_tracks(args.tracks, args.frames))
