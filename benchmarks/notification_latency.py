"""Time from an alert to its webhook POST, beside a receiver that hangs and one that is down.

Run `python -m benchmarks.notification_latency`. Adding and removing an alert level on the running
daemon raises each alert through the real analytics.
"""

import statistics
import tempfile
import threading
from datetime import datetime

from tests.helpers.agent import run_command, write_config
from tests.helpers.servers import WebhookReceiver

ALERT_COUNT = 50


def measure_latencies_ms(image):
    with (
        tempfile.TemporaryDirectory() as directory,
        WebhookReceiver().start() as receiver,
        WebhookReceiver(lambda _: threading.Event().wait()).start() as hanging,
        WebhookReceiver() as down,
    ):
        tables = {"hanging": {"url": hanging.url}, "down": {"url": down.url}}
        tables["measured"] = {"url": receiver.url} | ({"image": image} if image else {})
        with run_command("run", "--config", write_config(directory, notifications=tables)) as agent:
            agent.wait_for_count()
            for index in range(2 * ALERT_COUNT):
                alerts = {"count": [] if index % 2 else [0.5], "hold_s": 0, "forecast_s": 0}
                assert agent.send_request("/api/cameras/main/alerts", "PUT", alerts).status == 200
                receiver.wait_for_bodies(index + 1)
    return [
        1000 * (arrival_s - datetime.fromisoformat(body["time"]).timestamp())
        for body, arrival_s in zip(receiver.bodies, receiver.arrival_times_s, strict=True)
        if body["state"] == "start"
    ]


if __name__ == "__main__":
    for image in (None, "overlay"):
        values = measure_latencies_ms(image)
        print(
            f"image={image}: {len(values)} alerts, "
            f"median {statistics.median(values):.0f} ms, worst {max(values):.0f} ms"
        )
