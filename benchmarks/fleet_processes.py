"""A private run on a labelled fleet, with a real daemon for each camera and a real aggregator.

Each daemon holds its camera's training frames as imported labels. With --kill, a daemon or the
aggregator gets SIGKILL at random moments, and is started again. Privacy and training settings are
the defaults; only the deadlines and the pace differ, since all share one computer.
"""

import argparse
import asyncio
import hashlib
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from edge_agent.datasets.reader import read_dataset
from edge_agent.engines.model import CrowdModel
from edge_agent.engines.settings import ModelSettings
from edge_agent.federation.privacy.statement import read_statement
from edge_agent.trainer.camera_store import TrainingOutcome
from edge_agent.trainer.samples import import_images
from edge_lab.simulation.fleet import LabelledFleet, select_training_images
from edge_lab.simulation.processes import LONG_TIMEOUTS, CameraDaemon, LocalFleet


def prepare_daemon(directory, model, images):
    daemon = CameraDaemon(directory, model, 0.1, federation={"pace_s": 5})
    store = daemon.store
    import_images(store.samples, images, lambda image: image, model.settings.max_pixels)
    for sample in store.samples.list_samples():
        store.load_features(sample)
    # Personal heads are not measured here, and fitting them would take most of the time.
    store.heads.record_outcome(
        store.compute_input_digest(), TrainingOutcome(time_s=0, message="skipped", went_live=False)
    )
    return daemon


def hash_labels(daemons):
    samples = [sample for daemon in daemons for sample in daemon.store.samples.list_samples()]
    return {hashlib.sha256(repr((s, s.load_label())).encode()).digest() for s in samples}


async def kill_at_random(fleet, daemons, every_s, kills):
    rng = random.Random(0)
    while True:
        await asyncio.sleep(rng.expovariate(1 / every_s))
        victim = fleet.aggregator if rng.random() < 0.25 else rng.choice(daemons)
        victim.kill_process()
        victim.start()
        kills["aggregator" if victim is fleet.aggregator else "cameras"] += 1


async def train_camera(directory, daemons, kill_every_s):
    kills = Counter()
    async with LocalFleet(directory, gather_s=600, **LONG_TIMEOUTS) as fleet:
        await fleet.enroll_devices([daemon.name for daemon in daemons])
        began = time.monotonic()
        for daemon in daemons:
            daemon.start()
        await fleet.wait_until(lambda status: status["models"], 600, every_s=0.5)
        if kill_every_s:
            killer = asyncio.create_task(kill_at_random(fleet, daemons, kill_every_s, kills))
        status = await fleet.wait_until(
            lambda s: s["rounds"] and not s["models"][0]["run"], 3600, 1
        )
        if kill_every_s:
            killer.cancel()
        if not status["models"][0]["version"]:
            raise SystemExit(f"no model was made: {status['rounds'][0]['outcome']}")
        await fleet.wait_until(
            lambda _: all(d.store.load_fleet_correction().any() for d in daemons), 600
        )
    rounds = status["rounds"][::-1]
    return {
        "seconds": round(time.monotonic() - began),
        "kills": kills,
        "census": [record["outcome"] for record in rounds if not record["round"]],
        "survivors": [record["survivors"] for record in rounds if record["round"]],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="FLEET_CSV")
    parser.add_argument("--kill", type=float, metavar="S", help="the mean time between kills")
    parser.add_argument("--bundle", type=Path, default=ModelSettings().bundle)
    args = parser.parse_args()
    settings = ModelSettings(threads=1, bundle=args.bundle.absolute())
    images = select_training_images(read_dataset(args.data), args.data)
    with tempfile.TemporaryDirectory() as name, CrowdModel(settings) as model:
        daemons = [
            prepare_daemon(
                Path(name, f"camera-{n}"), model, [i for i in images if i.camera == camera]
            )
            for n, camera in enumerate(sorted({image.camera for image in images}))
        ]
        before = hash_labels(daemons)
        with ExitStack() as stack:
            for daemon in daemons:
                stack.callback(daemon.stop)
            result = asyncio.run(train_camera(Path(name), daemons, args.kill))
        spent = [read_statement(d.config.state_dir, d.config.federation) for d in daemons]
        result |= {
            "labels": len(before),
            "labels_lost": len(before - hash_labels(daemons)),
            "windows_trained": sum(statement.windows_trained for statement in spent),
            "max_epsilon_per_window": max(statement.epsilon_spent for statement in spent),
            "uploads": [statement.uploads for statement in spent],
        }
        weights = daemons[0].store.load_fleet_correction()
    data = LabelledFleet.load(args.data, ["test", "newcomer"], settings, train=False)
    result["objection"] = data.space.get_rejection_reason(weights)
    result["mae"] = {
        "before": data.compute_maes(data.space.create_zeros()),
        "after": data.compute_maes(weights),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
