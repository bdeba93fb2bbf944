"""An aggregator and seven daemons that label the bundled clip themselves, and learn together."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from edge_agent.assets import DEMO_CLIP
from edge_agent.capture.video import read_video
from edge_agent.common.arrays import Image
from edge_agent.engines.model import CrowdModel
from edge_agent.engines.settings import ModelSettings
from edge_agent.errors import UserError
from edge_agent.federation.privacy.ledger import WINDOW_S
from edge_agent.federation.privacy.statement import read_statement
from edge_agent.trainer.labeling import ModelLabeler
from edge_agent.trainer.samples import SampleStore
from edge_lab.simulation.processes import LONG_TIMEOUTS, CameraDaemon, LocalFleet

CAMERAS = 7
_FRAMES_EACH = 30
# Small, so that seven cameras fit on one computer, and so that the large model finds missed people.
_MODEL = ModelSettings.model_validate(
    {"max_pixels": 192 * 144, "threads": 1, "backend": "onnxruntime"}
)
_WAIT_S = 1800

Printer = Callable[[str], None]


def _create_daemon(directory: Path, model: CrowdModel, frames: Sequence[Image]) -> CameraDaemon:
    learning = {"keep_frames": True, "self_label": True}
    daemon = CameraDaemon(directory, model, 1, learning=learning, federation={"pace_s": 2})
    yesterday_s = time.time() - 86_400
    for minute, image in enumerate(frames):
        daemon.store.samples.save_frame(image, _MODEL.max_pixels, yesterday_s + minute * WINDOW_S)
    return daemon


async def _wait_for_all(
    daemons: Sequence[CameraDaemon], done: Callable[[CameraDaemon], object]
) -> None:
    deadline_s = time.monotonic() + _WAIT_S
    for daemon in daemons:
        while not done(daemon):
            daemon.check_running()
            if time.monotonic() > deadline_s:
                raise UserError(f"{daemon.name} timed out; the computer may be hot or full")
            await asyncio.sleep(0.2)


async def run_demo(directory: Path, log: Printer, *, stay: bool) -> None:
    frames = [frame.image for frame in read_video(DEMO_CLIP)]
    kept, unseen = frames[: CAMERAS * _FRAMES_EACH], frames[CAMERAS * _FRAMES_EACH :]
    with ExitStack() as stack:
        model = stack.enter_context(CrowdModel(_MODEL))
        daemons = [
            _create_daemon(directory / f"camera-{n + 1}", model, kept[n::CAMERAS])
            for n in range(CAMERAS)
        ]
        log(f"Each of {CAMERAS} cameras holds {_FRAMES_EACH} frames of the bundled clip.")
        log("They are dated a minute apart, yesterday, so that you need not wait for them.")
        log("The cameras count at a size so small that the shipped model misses people.")
        async with LocalFleet(directory, **LONG_TIMEOUTS) as fleet:
            password = fleet.server.password.read_text().strip()
            log(f"The fleet's page: http://127.0.0.1:{fleet.page_port} (any name, {password})")
            log(f"The first camera's page: {daemons[0].url}")
            for daemon in daemons:
                stack.callback(daemon.stop)
                daemon.start()
            log("The cameras are labelling their frames...")
            await _wait_for_all(daemons, lambda daemon: daemon.store.heads.read().last)
            await fleet.enroll_devices([daemon.name for daemon in daemons])
            log("All have enrolled.")
            await _print_rounds(fleet, log)
            await _wait_for_all(daemons, lambda daemon: daemon.store.load_fleet_correction().any())
            unseen_store = SampleStore(directory / "unseen", daemons[0].config.learning)
            stored = [
                unseen_store.save_frame(image, _MODEL.max_pixels, 0).load_image()
                for image in unseen
            ]
            _print_evaluation(daemons[0], model, stored, log)
            if stay:
                log("The pages stay up. Ctrl-C stops.")
                await asyncio.Future()


async def _print_rounds(fleet: LocalFleet, log: Printer) -> None:
    printed_count = 0

    def is_finished(status: Any) -> bool:
        nonlocal printed_count
        for record in status["rounds"][::-1][printed_count:]:
            printed_count += 1
            step = f"Round {record['round']}" if record["round"] else "Census"
            log(f"{step}: {record['survivors']} cameras, {record['outcome']}")
        return bool(printed_count) and not status["models"][0]["run"]

    if not (await fleet.wait_until(is_finished, _WAIT_S, every_s=0.5))["models"][0]["version"]:
        raise UserError("the run made no model; the computer may be hot or short of memory")


def _print_evaluation(
    daemon: CameraDaemon, model: CrowdModel, unseen: Sequence[Image], log: Printer
) -> None:
    space, labeler = daemon.store.space, ModelLabeler(threads=1)
    expected = np.array([len(labeler.predict_points(image)) for image in unseen])
    heads = {
        "Shipped": space.shipped,
        "Fleet's": space.build_head(daemon.store.load_fleet_correction()),
    }
    log(f"\nOn {len(unseen)} other frames, model-labelled with {expected.mean():.1f} people each:")
    for name, head in heads.items():
        counts = np.array([model.predict(image, head).count for image in unseen])
        error = np.abs(counts - expected).mean()
        log(f"  {name} model: counts {counts.mean():.1f}, mean error {error:.2f}")
    statement = read_statement(daemon.config.state_dir, daemon.config.federation)
    log("\n" + "\n".join(statement.sentences))
