"""Real clients against a real aggregator process."""

import asyncio
import functools
import inspect
import shutil
import time
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from edge_agent.federation.client import FleetClient
from edge_agent.federation.settings import FederationSettings
from edge_lab.simulation.data_sources import SyntheticDataSource
from edge_lab.simulation.processes import LocalFleet
from tests.federation.fleets import TARGET
from tests.helpers.requirements import require_tool

QUICK = FederationSettings(pace_s=60)
"""No window times out. `RunningFleet.connect` skips the wait for an upload's departure."""


def run_async(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def wait_until(predicate, timeout_s=90):
    deadline_s = time.monotonic() + timeout_s
    while not predicate():
        assert time.monotonic() < deadline_s, (
            f"{inspect.getsource(predicate).strip()} was false after timeout_s={timeout_s}"
        )
        await asyncio.sleep(0.01)


class RunningFleet(LocalFleet):
    def connect(self, state_dir, windows=80, trunk="synthetic", kind=FleetClient):
        client = kind(state_dir, QUICK, SyntheticDataSource(TARGET, windows, trunk))
        client.wait_for_departure = lambda *_: asyncio.sleep(0)
        self.tasks[client] = asyncio.create_task(client.run())
        return client

    async def connect_cameras(self, count, stem="camera", **options):
        directories = await self.enroll_devices([f"{stem}-{number}" for number in range(count)])
        return [self.connect(directory, **options) for directory in directories]

    async def disconnect(self, *clients):
        tasks = [self.tasks.pop(client) for client in clients]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def start_fleet(directory, rounds=4, **settings):
    default_settings = {
        "deadline_s": 60,
        "upload_deadline_s": 60,
        "training": {"rounds": rounds, "keep": 1},
    }
    async with RunningFleet(directory, **default_settings | settings) as fleet:
        fleet.tasks = {}
        try:
            yield fleet
        finally:
            await fleet.disconnect(*fleet.tasks)
    assert "Traceback" not in fleet.aggregator.log.read_text()


@asynccontextmanager
async def open_browser_page(url, **options):
    path = require_tool(shutil.which("chromium"), "install chromium")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=[offline])
        page, errors = await browser.new_page(**options), []
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto(url, wait_until="domcontentloaded")
        yield page
    assert errors == []


async def wait_for_text(page, selector, text):
    await expect(page.locator(selector)).to_contain_text(text, timeout=60_000)


async def wait_for_state(client, state):
    await wait_until(lambda: client.status.state == state)
    return client.status.detail


def has_version(version):
    return lambda status: any(model["version"] >= version for model in status["models"])
