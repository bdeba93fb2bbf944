import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from edge_agent import CrowdModel
from edge_agent.engines.bundle import SHIPPED_BUNDLE
from edge_agent.errors import UserError
from edge_lab.cli import main


def write_detector(path, names="{0: 'dog', 1: 'person'}"):
    """A graph with YOLO's interface that puts a `person` box on each red 16-pixel cell."""
    centres = np.mgrid[8:64:16, 8:64:16][::-1].reshape(1, 2, 16)
    weight = np.zeros((2, 3, 16, 16), np.float32)
    weight[1, 0] = 12 / 256
    constants = {
        "weight": weight,
        "bias": np.float32([-9, -8]),
        "shape": np.array([1, 2, 16]),
        "boxes": np.float32(np.hstack([centres, np.full((1, 2, 16), 16)])),
    }
    nodes = [
        helper.make_node("Conv", ["images", "weight", "bias"], ["logits"], strides=[16, 16]),
        helper.make_node("Reshape", ["logits", "shape"], ["flat"]),
        helper.make_node("Sigmoid", ["flat"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["output0"], axis=1),
    ]
    graph = helper.make_graph(
        nodes,
        "yolo",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, 64, 64])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [1, 6, 16])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=7)
    helper.set_model_props(model, {"names": names})
    onnx.save(model, path)
    return path


def test_a_detector_gives_the_boxes_before_and_after_quantising(tmp_path):
    export = write_detector(tmp_path / "mine.onnx")
    frame = np.zeros((128, 256, 3), np.uint8)
    frame[64:, 128:192, 2] = 255
    cv2.imwrite(str(tmp_path / "frame.png"), frame)
    for precision in ("fp32", "int8"):
        model = CrowdModel.load(detector=export, backend="onnxruntime")
        assert model.detector.engine.precision == precision
        found = model.predict(frame).detections
        assert found.boxes_xyxy.tolist() == [[128, 64, 192, 128]]
        assert found.scores[0] == pytest.approx(0.98, abs=0.01)
        assert main(["quantize", str(export), str(tmp_path)]) == 0

    gpu = onnx.load(tmp_path / "mine.tensorrt-int8.onnx").graph
    zeros = [numpy_helper.to_array(t) for t in gpu.initializer if t.name.endswith("zero_point")]
    assert zeros and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)


def test_other_networks_are_refused(tmp_path):
    with pytest.raises(UserError, match="not a YOLOv8 or YOLO11"):
        CrowdModel.load(detector=SHIPPED_BUNDLE / "float.onnx")
    with pytest.raises(UserError, match="none of its classes"):
        CrowdModel.load(detector=write_detector(tmp_path / "pets.onnx", "{0: 'dog', 1: 'cat'}"))
