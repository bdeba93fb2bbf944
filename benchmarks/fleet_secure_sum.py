"""Bytes and CPU time of one secure sum among ten cameras, beside Flower's SecAgg+.

Both run every client and the server in one process, with no network and no training. Ours also
encodes and parses each message, and checks signatures. The error is that of the mean update.
"""

import argparse
import json
import math
import subprocess
import time
from pathlib import Path

import numpy as np

from edge_agent.common.terminal import print_table
from edge_agent.engines.bundle import Bundle
from edge_agent.engines.head_space import HeadSpace
from edge_aggregator.strategy import ServerStrategy, TrainingSettings
from edge_lab.simulation.data_sources import SyntheticDataSource
from edge_lab.simulation.rounds import InProcessFleet

CAMERAS = 10
SIZE = 1_000_000


def measure_round(size, repeats, cameras=CAMERAS, room=CAMERAS, **options):
    updates = np.random.default_rng(0).standard_normal((cameras, size), np.float32)
    settings = TrainingSettings(**options)
    fleet = InProcessFleet([SyntheticDataSource(-update, 1) for update in updates], settings)
    training = ServerStrategy.create_untrained(fleet.handlers[0].data_source.shape)
    training.start_run(settings)
    training.run.round, training.run.windows = 1, room / 4
    seconds = []
    for _ in range(repeats):
        began = time.process_time()
        config = training.build_round_config(fleet.roster.number)
        (part,) = fleet.compute_secure_sums(config, training.weights)
        total = config.codec.decode(part.total)
        seconds.append(time.process_time() - began)
    expected = (updates / np.linalg.norm(updates, axis=1, keepdims=True)).sum(0)
    error = float(np.linalg.norm(total - expected) / np.linalg.norm(expected))
    return {
        "cpu_s": float(np.median(seconds)),
        "up_bytes": fleet.uploaded_bytes // (cameras * repeats),
        "down_bytes": fleet.downloaded_bytes // (cameras * repeats),
        "error": None if part.sigma else error,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower", metavar="PYTHON", help="a Python that has flwr 1.42.0")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    rows = {}
    if args.flower:
        script = Path(__file__).with_name("fleet_flower.py")
        command = [args.flower, script, *map(str, (CAMERAS, SIZE, args.repeats))]
        rows["Flower SecAgg+, 1M, no noise"] = json.loads(subprocess.check_output(command))
    dense, head = {"max_values": SIZE, "keep": 1}, HeadSpace(Bundle.open()).size
    rows["1M, no noise"] = measure_round(SIZE, args.repeats, epsilon=math.inf, **dense)
    rows["1M, epsilon 1 per window"] = measure_round(SIZE, 1, **dense)
    rows["1M, defaults"] = measure_round(SIZE, args.repeats, room=1000)
    rows[f"the head ({head}), defaults"] = measure_round(head, args.repeats, room=1000)
    rows["the head, defaults, 32 cameras"] = measure_round(head, args.repeats, 32, room=1000)
    print_table(
        ["Round", "CPU s", "Up, bytes a camera", "Down", "Error"],
        (
            [
                name,
                f"{r['cpu_s']:.3f}",
                r["up_bytes"],
                r["down_bytes"],
                r["error"] and f"{r['error']:.1%}",
            ]
            for name, r in rows.items()
        ),
    )


if __name__ == "__main__":
    main()
