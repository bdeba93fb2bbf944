"""Time a week's report on 40 cameras: four daemons of ten, each camera with two zones.

The history is generated, with minute and hour rows, and 250 incidents on each daemon. A fifth
daemon serves the page's HTML file, and `edge-agent report` is timed with Python's start-up.

    python -m benchmarks.site_report [--out DIRECTORY]
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import psutil

from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.history.database import (
    DAY_S,
    HOUR_S,
    LEVEL_PREFIX,
    UPTIME_SERIES,
    HistoryDatabase,
)
from edge_agent.outputs.incidents.store import IncidentStore
from tests.helpers.agent import run_command, write_config
from tests.helpers.waiting import find_free_port, wait_until

PEER_COUNT, CAMERA_COUNT, INCIDENT_COUNT, RUN_COUNT = 4, 10, 250, 3
MEASURES = ("count", "density", "peak_density", "speed", "flow", "pressure")
# Counts rise towards 17:00 UTC, and differ by day and series.
INSERT_ROLLUPS = """
WITH RECURSIVE times (t) AS (SELECT ?1 UNION ALL SELECT t + ?3 FROM times WHERE t + ?3 < ?2)
INSERT INTO rollups SELECT ?3, t, id, ?3, ?3 * value, value + 300 FROM (
    SELECT t, id, (18 - abs(t / 3600 % 24 - 17)) * (20 + (id + t / 86400) % 7 * 10) AS value
    FROM times CROSS JOIN series)
"""


def write_state(directory, start_s, end_s):
    series = [UPTIME_SERIES]
    for camera in (f"camera-{index}" for index in range(CAMERA_COUNT)):
        for zone in ("", "stairs", "platform"):
            series += [(camera, zone, measure) for measure in MEASURES]
            series.append((LEVEL_PREFIX + camera, zone, "normal"))
    with closing(HistoryDatabase(directory / "history.db")) as database:
        with database.open_transaction() as connection:
            connection.executemany("INSERT INTO series VALUES (NULL, ?, ?, ?)", series)
            for step_s in (60, HOUR_S):
                connection.execute(INSERT_ROLLUPS, (start_s, end_s, step_s))
        database.fetch_rows("PRAGMA wal_checkpoint(TRUNCATE)")
    with closing(IncidentStore(directory / "incidents.db")) as store:
        for index in range(INCIDENT_COUNT):
            time_s = start_s + (end_s - start_s) * index // INCIDENT_COUNT
            event = {"id": f"e{index}", "type": "alert", "name": "warning", "zone": "stairs"}
            event |= {"camera": f"camera-{index % CAMERA_COUNT}", "time": format_iso_time(time_s)}
            event["message"] = "Stairs: warning, 3.2 people per square metre"
            acknowledgement = {"by": "operator", "time": format_iso_time(time_s + index % 90)}
            store.run_statement(
                "INSERT INTO incidents (id, start_s, end_s, start_event, acknowledgement) "
                "VALUES (?, ?, ?, ?, ?)",
                *(event["id"], time_s, time_s + 200, *map(json.dumps, (event, acknowledgement))),
            )
        store.commit()


def get_cpu_time_s(agents):
    peer_time_s = sum(sum(psutil.Process(a.process.pid).cpu_times()[:2]) for a in agents)
    return peer_time_s + sum(psutil.Process().cpu_times()[2:4])


def download_report(url):
    with urlopen(url) as response:
        assert b"MISSING" not in response.read()


def measure_action(action, agents):
    wall_times_s, initial_cpu_s = [], get_cpu_time_s(agents)
    for _ in range(RUN_COUNT):
        start_s = time.monotonic()
        action()
        wall_times_s.append(time.monotonic() - start_s)
    cpu_s = (get_cpu_time_s(agents) - initial_cpu_s) / RUN_COUNT
    return {"wall_s": round(statistics.median(wall_times_s), 2), "cpu_s": round(cpu_s, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keep the last report in this directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        directory, end_s = Path(name), int(time.time()) // DAY_S * DAY_S
        write_state(directory / "state", end_s - 9 * DAY_S, end_s)
        agents = []
        for index in range(PEER_COUNT):
            shutil.copytree(directory / "state", directory / f"{index}/state")
            # A daemon needs a camera or a peer. An absent peer leaves it idle.
            peers = {"absent": {"url": f"http://127.0.0.1:{find_free_port()}"}}
            path = write_config(directory / str(index), cameras={}, peers=peers)
            command = run_command("run", "--config", path, stderr=subprocess.DEVNULL)
            agents.append(stack.enter_context(command))
        for agent in agents:  # Each checks its whole history when it starts.
            process = psutil.Process(agent.process.pid)
            wait_until(lambda process=process: process.cpu_percent(0.5) < 5, 300)
        peers = {f"peer-{index}": {"url": agent.url} for index, agent in enumerate(agents)}
        HistoryDatabase(directory / "room/history.db").close()
        path = write_config(directory, device="room", state_dir="room", cameras={}, peers=peers)
        room = stack.enter_context(run_command("run", "--config", path))
        last_day = date.today() - timedelta(2)
        command = [sys.executable, "-m", "edge_agent", "report", "--config", path]
        command += ["--to", str(last_day), "--out", args.out or directory, "--timezone"]
        for timezone in ("Asia/Kolkata", "Europe/London"):
            url = f"{room.url}/api/report.html?to={last_day}&timezone={timezone}"
            actions = {
                "command": partial(subprocess.check_output, [*command, timezone]),
                "page": partial(download_report, url),
            }
            for interface, action in actions.items():
                results = measure_action(action, [room, *agents])
                print(json.dumps({"timezone": timezone, "interface": interface} | results))


if __name__ == "__main__":
    main()
