import asyncio
import time

import numpy as np
import psutil
import pytest

from edge_agent import CrowdModel
from edge_agent.federation.round_config import build_model_spec
from edge_agent.trainer.samples import Label
from edge_lab.simulation.processes import CameraDaemon
from tests.edge_aggregator.running import (
    has_version,
    open_browser_page,
    run_async,
    start_fleet,
    wait_for_text,
    wait_until,
)


@pytest.mark.parametrize("rule", [{}, {"algorithm": "pfpa", "local_epochs": 2}], ids=str)
@run_async
async def test_daemon_enrolls_trains_and_reports_its_privacy_spending(tmp_path, street, rule):
    with CrowdModel.load(backend="onnxruntime", threads=1, max_pixels=256 * 192) as model:
        tables = {"federation": {"pace_s": 1}, "learning": {"min_free_memory_mb": 0}}
        daemon = CameraDaemon(tmp_path / "gate", model, 1, **tables)
    store = daemon.store
    for minute in range(3):
        sample = store.samples.save_frame(street + minute, 256 * 192, time.time() - 60 * minute)
        sample.set_label(Label(by="operator", points=[(0.5, 0.5)]))
    target = np.full(store.space.size, 0.002, np.float32)
    most_trainers = 0

    def is_live():
        nonlocal most_trainers
        most_trainers = max(most_trainers, len(psutil.Process(daemon.process.pid).children()))
        return (
            store.load_fleet_correction().any()
            and store.heads.read().inputs == store.compute_input_digest()
        )

    daemon.start()
    try:
        async with start_fleet(
            tmp_path, upload_deadline_s=120, training={"rounds": 2, **rule}
        ) as fleet:
            watching = asyncio.create_task(wait_until(is_live))
            await fleet.enroll_devices(["gate"])
            for directory in await fleet.enroll_devices([f"peer-{number}" for number in range(4)]):
                data_source = fleet.connect(directory, windows=2000 if rule else 200).data_source
                data_source.shape = build_model_spec(model.bundle, store.space)
                data_source.target = target
            await fleet.wait_until(has_version(1))
            await watching
            assert most_trainers == 1
            async with open_browser_page(daemon.url) as page:
                await wait_for_text(page, "#fleet", "3 labelled minutes have helped")
                await wait_for_text(page, "#fleet", "has spent is 1.00")
                await wait_for_text(page, "#fleet", "version 1")
                fleet.aggregator.stop()
                await wait_for_text(page, "#fleet", "Cannot reach the aggregator")
    finally:
        daemon.stop()
    assert "Traceback" not in daemon.log.read_text()
    assert "left out" not in daemon.log.read_text()
