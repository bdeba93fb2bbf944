"""A default round among 1,000 enrolled cameras, of which a tenth drop out.

The aggregator is a real process. The cameras share this one, but each has the real client, its own
TLS connection, keys and ledger on disk. Only their gradients are synthetic. A dropout leaves at a
random phase; half of them hang up, and half stay connected and silent until the deadline.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import tempfile
from pathlib import Path

import numpy as np
import psutil

from edge_agent.engines.bundle import Bundle
from edge_agent.engines.head_space import HeadSpace
from edge_agent.federation.client import FleetClient
from edge_agent.federation.secure_aggregation.cohort import PHASES
from edge_agent.federation.settings import FederationSettings
from edge_lab.simulation.data_sources import SyntheticDataSource
from edge_lab.simulation.processes import LocalFleet

WINDOWS = 24


class Dropout(FleetClient):
    phase, hangs_up = "", False

    async def handle_request(self, handler, request):
        reply = await super().handle_request(handler, request)
        if handler.round_config.round == 1 and request.HasField(self.phase):
            if self.hangs_up:
                raise asyncio.CancelledError
            await asyncio.Future()
        return reply


async def measure_round(directory, count, share):
    target, rng = np.full(HeadSpace(Bundle.open()).size, 0.05), random.Random(0)
    async with LocalFleet(directory, gather_s=600) as fleet:
        clients = []
        for index, state in enumerate(
            await fleet.enroll_devices([f"camera-{n}" for n in range(count)])
        ):
            kind = Dropout if index < share * count else FleetClient
            clients.append(
                kind(state, FederationSettings(pace_s=5), SyntheticDataSource(target, WINDOWS))
            )
            clients[-1].phase, clients[-1].hangs_up = rng.choice(PHASES), index % 2
        tasks = [asyncio.create_task(client.run()) for client in clients]
        status = await fleet.wait_until(
            lambda s: any(r["round"] for r in s["rounds"]), 600, every_s=1
        )
        process = psutil.Process(fleet.aggregator.process.pid)
        peak_kb = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        cpu_s = sum(process.cpu_times()[:2])
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    keys = ("round", "invited", "survivors", "seconds", "outcome")
    return {
        "rounds": [{key: record[key] for key in keys} for record in reversed(status["rounds"])],
        "aggregator_peak_mb": round(int(peak_kb) * 1024 / 1e6),
        "aggregator_cpu_s": round(cpu_s, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cameras", type=int, default=1000)
    parser.add_argument("--dropouts", type=float, default=0.1, metavar="SHARE")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with tempfile.TemporaryDirectory() as directory:
        print(
            json.dumps(
                asyncio.run(measure_round(Path(directory), args.cameras, args.dropouts)), indent=1
            )
        )


if __name__ == "__main__":
    main()
