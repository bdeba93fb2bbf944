import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers.agent import run_command

ROOT = Path(__file__).parents[1]


def test_an_installed_copy_runs_outside_the_checkout_without_torch(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, True, shutil.ignore_patterns(".*", "data", "runs", "build"))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", site, source]
    subprocess.run(pip, check=True)
    shutil.rmtree(source)
    (site / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    options = {"cwd": site, "env": os.environ | {"PYTHONPATH": str(site), "HOME": str(tmp_path)}}

    def run_python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], text=True, **options)

    where = "from edge_agent.engines.bundle import Bundle; print(Bundle.open().directory)"
    assert Path(run_python("-c", where).strip()).is_relative_to(site)
    with run_command("demo", "--port", 0, **options) as agent:
        assert agent.wait_for_count()["count"] > 1
        assert b"Overview" in agent.send_request("/").body
        assert b"History" in agent.send_request("/live").body
    run_python(site / "bin/edge-aggregator", "init", "--address", "127.0.0.1")
    assert (site / "fleet-server/aggregator.toml").exists()
    assert "fednova" in run_python(site / "bin/edge-lab", "recommend")
