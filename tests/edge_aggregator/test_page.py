import aiohttp

from tests.edge_aggregator.running import (
    has_version,
    open_browser_page,
    run_async,
    start_fleet,
    wait_for_text,
)


@run_async
async def test_page_and_metrics_show_a_run_behind_a_login(tmp_path):
    async with start_fleet(tmp_path, rounds=2) as fleet:
        url, password = f"http://127.0.0.1:{fleet.page_port}", fleet.server.password.read_text()
        await fleet.connect_cameras(5, trunk="<b>bold</b>")
        await fleet.wait_until(has_version(1))
        async with aiohttp.ClientSession(url) as session:
            for path in ("/", "/api/status", "/metrics"):
                assert (await session.get(path)).status == 401
            login = {"Authorization": f"Bearer {password.strip()}"}
            metrics = await (await session.get("/metrics", headers=login)).text()
        assert 'edge_aggregator_rounds_total{outcome="summed"} 4.0' in metrics
        assert "edge_aggregator_cameras_online 5.0" in metrics

        login = {"username": "owner", "password": password.strip()}
        async with open_browser_page(url, http_credentials=login) as page:
            await wait_for_text(page, "#summary", "5 of 5 enrolled cameras are online")
            await wait_for_text(page, "#models", "Version 1")
            await wait_for_text(page, ".versions", "5 devices")
            await wait_for_text(page, ".versions", "±")
            await wait_for_text(page, "#cameras", "<b>bold</b>")
            await wait_for_text(page, "#rounds", "new windows")
            fleet.aggregator.stop()
            await wait_for_text(page, "#problem", "does not answer")
