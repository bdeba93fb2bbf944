"""For owners of a Jetson: `pytest -m gpu`. Each precision builds an engine, which takes minutes."""

import pytest

from edge_agent import CrowdModel
from edge_agent.engines.backends import find_tensorrt_python, wait_for_gpu

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(find_tensorrt_python() is None, reason="needs TensorRT and a GPU"),
]


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_gpu_counts_as_the_cpu_does(model, street, precision):
    with CrowdModel.load(backend="tensorrt", precision=precision) as on_gpu:
        wait_for_gpu(on_gpu.engine)
        count = on_gpu.predict(street).count
        assert on_gpu.engine.backend == "tensorrt"
        assert "failed" not in (on_gpu.engine.notice or "")
    assert count == pytest.approx(model.predict(street).count, rel=0.1, abs=1)
