import json
import os
import secrets
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest

from edge_lab.cli import main
from edge_lab.simulation.summary import PUBLISHED
from edge_lab.simulation.sweep import prepare_ray_environment
from tests.helpers.waiting import find_free_port, is_listening, wait_until

SWEEP = """
[defaults]
data = "tiny"
algorithm = ["fedavg", "pfpa", "central"]
seed = [0, 1]
rounds = 2
clients = 2
max_pixels = 110592

[settings."$a|b$"]
skew = ["time", "feature"]
"""


def build_arguments(tiny_set, directory, text=SWEEP):
    directory.mkdir(exist_ok=True)
    (directory / "sweep.toml").write_text(text)
    return ["sweep", str(directory / "sweep.toml"), str(directory), "--data", str(tiny_set.parent)]


def read_scores(directory):
    runs = {file.name: json.loads(file.read_text()) for file in directory.glob("runs/*.json")}
    return {name: (run["history"], run["by_client"], run["mae"]) for name, run in runs.items()}


@pytest.fixture(scope="module")
def finished(tiny_set, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    assert main(build_arguments(tiny_set, directory)) == 0
    return directory


def test_sweep_writes_a_table_and_plots_and_resumes(tiny_set, finished, capsys):
    header, _, time_row, _ = (finished / "table.md").read_text().splitlines()
    assert header == "| Setting | Before | fedavg | pfpa | central |"
    assert time_row.startswith(r"| $a\|b$, skew time (MAE) |")
    for name in ("rounds", "clients", "bytes", "time"):
        assert cv2.imread(str(finished / f"{name}.png")).std() > 10
    before = read_scores(finished)
    assert len(before) == 12
    next(finished.glob("runs/*.json")).unlink()
    assert main(build_arguments(tiny_set, finished)) == 0
    assert capsys.readouterr().err.startswith("1 of 1: ")
    assert read_scores(finished) == before


def test_processes_give_identical_results(tiny_set, finished, tmp_path):
    assert main([*build_arguments(tiny_set, tmp_path), "--jobs", "2"]) == 0
    assert read_scores(tmp_path) == read_scores(finished)


def test_ray_starts_without_telemetry_or_metadata_probes(tiny_set, tmp_path, monkeypatch):
    observed = []

    def record_environment(address, **options):
        observed.append((Path.home() / "ray_bootstrap_config.yaml").read_text())
        observed.extend(os.environ[f"RAY_USAGE_STATS_{key}"] for key in ("ENABLED", "REPORT_URL"))
        raise ConnectionError

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=record_environment))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    home = Path.home()
    assert main([*build_arguments(tiny_set, tmp_path), "--ray", "127.0.0.1:1"]) == 1
    assert (observed, Path.home()) == (["{}", "0", "off"], home)


def test_local_ray_gives_identical_results(tiny_set, finished, tmp_path):
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment, port = os.environ | loopback | prepare_ray_environment(tmp_path), find_free_port()
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    programs = Path(sys.executable).parent
    start = ["start", "--head", "--block", f"--port={port}", "--node-ip-address=127.0.0.1"]
    start += ["--num-cpus=2", "--include-dashboard=false", "--object-store-memory=100000000"]
    with subprocess.Popen([programs / "ray", *start], env=environment) as cluster:
        try:
            wait_until(lambda: is_listening(port))
            line = [*build_arguments(tiny_set, tmp_path), "--ray", f"127.0.0.1:{port}"]
            subprocess.run([programs / "edge-lab", *line], env=environment, check=True)
        finally:
            cluster.terminate()
    assert read_scores(tmp_path) == read_scores(finished)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("rounds", "round", "did you mean `rounds`"),
        ("[0, 1]", "[]", "empty"),
        ("tiny", "x", "no such"),
    ],
)
def test_wrong_sweep_is_rejected_before_any_run(tiny_set, tmp_path, capsys, old, new, cause):
    assert main(build_arguments(tiny_set, tmp_path, SWEEP.replace(old, new))) == 1
    assert cause in capsys.readouterr().err
    assert not read_scores(tmp_path)


def test_recommend_prints_the_decision_tree_and_the_sweep_results(finished, capsys):
    assert main(["recommend", "--results", str(finished), "--json"]) == 0
    advice = json.loads(capsys.readouterr().out)
    assert advice["several"]["paper"] == "fednova" and advice["several"]["choice"] is None
    assert advice["one"]["choice"] in ("fedavg", "pfpa") and len(advice["one"]["evidence"]) == 2
    assert main(["recommend"]) == 0
    assert "nothing" not in capsys.readouterr().out


def test_docs_table_matches_the_published_summary():
    page = (Path(__file__).parents[3] / "docs/research.md").read_text()
    for row in json.loads(PUBLISHED.read_text())["rows"]:
        digits = 2 if row["measure"] == "mae" else 3
        for cell in row["cells"].values():
            assert f"{cell['mean']:.{digits}f} ± {cell['deviation']:.{digits}f}" in page
