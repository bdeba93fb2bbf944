"""A control room with 40 cameras on 10 daemons: alert to screen, CPU time and memory.

Run `python -m benchmarks.site_load`; it needs chromium. Every daemon is a real process, and the
peers require TLS and a token. To fit two cores, each camera counts a 320x240 still every 4 s
with the shipped model. Setting a low level on a peer raises each alert through its analytics.
"""

import argparse
import random
import shutil
import ssl
import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import cv2
import psutil
from playwright.sync_api import sync_playwright

from edge_agent.assets import DEMO_CLIP
from edge_agent.capture.video import read_video
from edge_agent.web.credentials import write_self_signed_certificate
from tests.helpers.agent import EVERYTHING, LEFT, Client, run_command, write_config
from tests.helpers.waiting import wait_until

PEER_COUNT, CAMERAS_PER_PEER = 10, 4
TOKEN = "benchmark-token"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
QUIET_ALERTS = {"count": [1000], "hold_s": 0, "forecast_s": 0}
RECORD_ROWS_SCRIPT = """() => {
    window.shownAtMs = {};
    new MutationObserver(() => {
        for (const row of document.querySelectorAll("#alarms .new")) {
            const id = row.dataset.key.split("/").at(-1);
            requestAnimationFrame(() => (shownAtMs[id] ??= Date.now()));
        }
    }).observe(document.getElementById("alarms"), { childList: true });
}"""


def start_peers(root, stack):
    image = cv2.resize(next(read_video(DEMO_CLIP)).image[100:400, 368:], (320, 240))
    cv2.imwrite(str(root / "still.jpg"), image)
    write_self_signed_certificate(root / "c.pem", root / "k.pem", "127.0.0.1")
    shapes = {"all": EVERYTHING, "left": LEFT}
    zones = {name: {"points": points, "alerts": QUIET_ALERTS} for name, points in shapes.items()}
    camera = {"source": "../still.jpg", "zones": zones, "playback_fps": 0.25}
    camera |= {"motion": False, "self_calibration": False}
    tables = {
        "cameras": {f"c{index}": camera for index in range(CAMERAS_PER_PEER)},
        "web": {"certificate": "../c.pem", "key": "../k.pem", "password": TOKEN},
        "model": {"threads": 1, "max_zoom": 1},
    }
    tls, peers = ssl.create_default_context(cafile=root / "c.pem"), {}
    for name in (f"p{index}" for index in range(PEER_COUNT)):
        (root / name).mkdir()
        path = write_config(root / name, device=name, **tables)
        agent = stack.enter_context(run_command("run", "--config", path))
        peers[name] = Client(agent.url, tls)
        peers[name].process = agent.process
    return peers


def measure_core_fraction(process, work):
    """Return the result of `work()`, and the CPU time of `process` over the elapsed time."""
    start_cpu_s, start_s = sum(process.cpu_times()[:2]), time.monotonic()
    result = work()
    return result, (sum(process.cpu_times()[:2]) - start_cpu_s) / (time.monotonic() - start_s)


def measure_latency_ms(page, peer, camera):
    route = f"/api/cameras/{camera}/alerts"
    assert peer.send_request(route, "PUT", QUIET_ALERTS | {"count": [0.01]}, HEADERS).status == 200

    def find_start_event():
        events = peer.send_request("/api/events?limit=1", headers=HEADERS).json()["events"]
        return next((e for e in events if (e["camera"], e["state"]) == (camera, "start")), None)

    event = wait_until(find_start_event)
    shown_ms = page.wait_for_function("id => shownAtMs[id]", arg=event["id"], polling=200)
    return shown_ms.json_value() - 1000 * datetime.fromisoformat(event["time"]).timestamp()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alerts", type=int, default=12, help="up to 40")
    parser.add_argument("--screenshot", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        peers = start_peers(Path(directory), stack)
        print("The peers have started.", flush=True)
        cameras = [(name, f"c{index}") for name in peers for index in range(CAMERAS_PER_PEER)]
        parts = [f"{name}:{camera}/left" for name, camera in cameras]
        path = write_config(
            directory,
            cameras={},
            peers={n: {"url": p.url, "token": TOKEN, "ca_file": "c.pem"} for n, p in peers.items()},
            areas={"station": {"parts": parts, "alerts": QUIET_ALERTS}},
        )
        room = stack.enter_context(run_command("run", "--config", path))
        process = psutil.Process(room.process.pid)
        wait_until(lambda: room.get_status()["areas"]["station"]["count"] is not None)
        _, idle_fraction = measure_core_fraction(process, lambda: time.sleep(10))
        print(f"No page open: {idle_fraction:.1%} of a core", flush=True)

        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        page.goto(f"{room.url}/?wall=1")
        page.wait_for_function("() => document.querySelectorAll('#tiles [src]').length === 40")
        page.evaluate(RECORD_ROWS_SCRIPT)
        chosen = random.Random(0).sample(cameras, args.alerts)
        latencies_ms, fraction = measure_core_fraction(
            process, lambda: [measure_latency_ms(page, peers[name], c) for name, c in chosen]
        )
        print(f"One wall, during alerts: {fraction:.1%} of a core")
        print(f"Memory: {process.memory_info().rss / 1e6:.0f} MB")
        print(f"/api/site: {len(room.send_request('/api/site').body) / 1e3:.0f} kB")
        print(f"Alert to screen: median {statistics.median(latencies_ms):.0f} ms,", end=" ")
        print(f"worst {max(latencies_ms):.0f} ms", flush=True)

        frozen_process, start_s = psutil.Process(peers["p0"].process.pid), time.monotonic()
        frozen_process.suspend()
        stack.callback(frozen_process.resume)
        page.locator("#alarms .new", has_text="silent").wait_for()
        print(f"Hung peer to its incident on screen: {time.monotonic() - start_s:.1f} s")
        if args.screenshot:
            page.screenshot(path=args.screenshot)


if __name__ == "__main__":
    main()
