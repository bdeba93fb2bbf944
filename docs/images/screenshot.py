"""Take screenshots of the demo's pages for the docs: `python docs/images/screenshot.py`."""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from edge_agent.daemon.app import Daemon
from edge_agent.daemon.demo import create_site_demo_config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path(__file__).with_name("page.png"))
parser.add_argument("--wait-s", type=float, default=128, help="long enough to fill the chart")
parser.add_argument("--phone", action="store_true")
args = parser.parse_args()

with (
    tempfile.TemporaryDirectory() as directory,
    Daemon(create_site_demo_config(Path(directory), web={"port": 0})) as daemon,
    sync_playwright() as playwright,
):
    daemon.stopping.wait(args.wait_s)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    size = {"width": 390, "height": 844} if args.phone else {"width": 1360, "height": 900}
    page = browser.new_page(viewport=size)
    page.goto(daemon.url)
    page.get_by_role("button", name="Acknowledge").first.wait_for()
    page.wait_for_timeout(2000)
    clip = {"x": 0, "y": 0, "width": size["width"], "height": 610}
    page.screenshot(path=args.out.with_name("overview.png"), clip=clip)
    page.goto(f"{daemon.url}/live")
    page.locator("#chart .series").first.wait_for(state="attached")
    page.wait_for_timeout(1000)
    page.screenshot(path=args.out, full_page=True)
    if not args.phone:
        page.set_viewport_size({"width": 1200, "height": 760})
        page.get_by_role("link", name="Teach").click()
        page.locator("#board circle").first.wait_for()
        page.screenshot(path=args.out.with_name("label.png"))
