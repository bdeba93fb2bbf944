"""The config's `[model]` keys as command-line options. Importing this loads no array library."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_agent.common.options import parse_positive_int

if TYPE_CHECKING:
    from edge_agent.engines.settings import ModelSettings


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add an option for each key of the config's `[model]` table."""
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--bundle", metavar="NAME", help="fast (default), large, or a bundle's directory")
    add("--backend", choices=["auto", "onnxruntime", "tensorrt"], help="default: auto")
    add("--precision", choices=["int8", "fp16", "fp32"], help="default: the backend's fastest")
    add("--threads", type=parse_positive_int, metavar="N", help="CPU threads for the network")
    add(
        "--max-pixels",
        type=parse_positive_int,
        metavar="N",
        help="scale larger frames down to this",
    )
    add("--max-zoom", type=float, metavar="N", help="limit the tiles over small people; 1: none")
    add("--min-score", type=float, metavar="S", help="drop person boxes that score less (0 to 1)")
    add("--detector", type=Path, metavar="ONNX", help="a YOLOv8 or YOLO11 export for the boxes")


def parse_model_settings(args: argparse.Namespace, **overrides: Any) -> "ModelSettings":
    """Return the settings from the options in `args`, then `overrides`. Raises `UserError`."""
    from edge_agent.common.schema import parse_settings
    from edge_agent.engines.settings import ModelSettings

    explicit = {
        k: v for k, v in vars(args).items() if k in ModelSettings.model_fields and v is not None
    }
    return parse_settings(ModelSettings, explicit | overrides, "options")
