"""Crowd counting for cameras.

>>> from edge_agent import CrowdModel
>>> prediction = CrowdModel.load().predict(image_bgr)  # doctest: +SKIP
"""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edge_agent.engines.model import CrowdModel

# ONNX Runtime reports to Microsoft unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = ["CrowdModel"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `edge-agent --help` loads no array library.
    if name == "CrowdModel":
        from edge_agent.engines.model import CrowdModel

        return CrowdModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
