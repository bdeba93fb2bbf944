import json

import pytest

from edge_agent.cli import main

QUICK = [
    "bench",
    "--backend",
    "onnxruntime",
    "--size",
    "160x120",
    "--warmup",
    "1",
    "--threads",
    "1",
]


def test_json_has_the_documented_fields(capsys):
    assert main([*QUICK, "--frames", "4", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["backend"], result["precision"], result["frames"]) == ("onnxruntime", "int8", 4)
    assert list(result["precisions"]) == ["int8", "fp32"]
    assert "power_w" in result and result["memory_mb"] > 20
    total, *stages = result["latency_ms"].values()
    assert list(result["latency_ms"]) == ["total", "preprocess", "network", "density", "boxes"]
    assert 0 < total["p50"] <= total["p95"] <= total["p99"]
    assert sum(stage["mean"] for stage in stages) <= total["mean"] + 0.01
    assert 0 < result["fps"] <= 1001 / total["mean"]


def test_prints_a_table_and_writes_a_report(capsys, tmp_path):
    page = tmp_path / "report.html"
    assert main([*QUICK, "--seconds", "0.1", "--precision", "fp32", "--html", str(page)]) == 0
    table = capsys.readouterr().out
    assert "fp32" in table and "int8" not in table and "Power:" in table
    assert "<polyline" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seconds", "nan"], "--seconds"),
        (["--html", "/no/such/folder/report.html"], "folder that exists"),
        (["--precision", "fp16"], "needs TensorRT"),
    ],
)
def test_bad_options_get_one_line(capsys, options, message):
    assert main([*QUICK, *options]) == 1
    out, error = capsys.readouterr()
    assert not out and message in error and error.count("\n") == 1
