"""Training, export, evaluation and simulation. Nothing here runs on a camera."""

import edge_agent  # noqa: F401 (first, since it switches ONNX Runtime's telemetry off)
