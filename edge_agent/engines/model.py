"""From a frame to its density map and person boxes."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edge_agent.common.arrays import Floats, Image
from edge_agent.common.schema import parse_settings
from edge_agent.engines.backends import open_engine
from edge_agent.engines.bundle import Bundle
from edge_agent.engines.engine import Engine
from edge_agent.engines.geometry import Layout
from edge_agent.engines.head import Head
from edge_agent.engines.prediction import Prediction
from edge_agent.engines.settings import ModelSettings
from edge_agent.engines.tiling import refine_density
from edge_agent.engines.yolo import YoloDetector

Lap = Callable[[str], None]
"""Called with a stage's name as the stage ends."""


def _ignore_stage(stage: str) -> None:
    pass


class PendingPrediction:
    """A frame that `CrowdModel.start_prediction` has submitted to the engine."""

    def __init__(self, decode_outputs: Callable[[], Prediction]) -> None:
        self._decode_outputs = decode_outputs

    @cached_property
    def _prediction(self) -> Prediction:
        return self._decode_outputs()

    def get_result(self) -> Prediction:
        """Wait for the engine and return the prediction. This counts as a use of the model."""
        return self._prediction


class CrowdModel:
    """A bundle on an engine. Use it from one thread at a time."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.bundle = Bundle.open(settings.bundle)
        self.head = self.bundle.read_head()
        self.detector = YoloDetector(settings.detector, settings) if settings.detector else None
        self.engine = open_engine(self.bundle.graphs, settings, self.head)

    @classmethod
    def load(cls, bundle: str | Path | None = None, **settings: Any) -> "CrowdModel":
        """Load `fast`, `large` or a bundle directory. Keywords are the keys of `[model]`."""
        values = settings | ({"bundle": bundle} if bundle else {})
        return cls(parse_settings(ModelSettings, values, "CrowdModel.load"))

    @property
    def engines(self) -> list[Engine]:
        return [self.engine, self.detector.engine] if self.detector else [self.engine]

    def compute_layout(self, frame_wh: tuple[int, int]) -> Layout:
        """Return the scale and padding of a frame of `frame_wh` pixels in the first pass."""
        return Layout.fit(frame_wh, self.bundle.manifest.multiple, self.settings.max_pixels)

    def _validate_image(self, image: Image) -> Layout:
        if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size):
            raise ValueError("the image must be a non-empty NumPy array of uint8")
        if image.shape[2:] != (3,):
            raise ValueError(f"the image must be BGR of shape (height, width, 3): {image.shape}")
        return self.compute_layout((image.shape[1], image.shape[0]))

    def _prepare_input(self, image: Image, layout: Layout) -> Image:
        buffer = self.engine.get_input_buffer((1, *layout.input_wh[::-1], 3))
        if buffer is None:
            return layout.prepare(image)[None]
        layout.prepare(image, buffer[0])
        return buffer

    def compute_features(self, image: Image) -> Floats:
        """Return the trunk's (rows, columns, features) grid, which tiles the frame evenly.

        It is meant for training: on TensorRT it costs one run for each six features.
        """
        layout = self._validate_image(image)
        return layout.crop(self.engine.run(self._prepare_input(image, layout))[0])

    def _start_network(self, layout: Layout, tensor: Image, head: Head) -> Callable[[], Floats]:
        """Submit `tensor`. The result waits for the head's (6, rows, columns) outputs, cropped."""
        wait_for_outputs = self.engine.start(tensor, head)
        return lambda: layout.crop(wait_for_outputs()[0].transpose(1, 2, 0)).transpose(2, 0, 1)

    def start_prediction(
        self, image: Image, head: Head | None = None, lap: Lap = _ignore_stage
    ) -> PendingPrediction:
        """Start `predict` without waiting for the GPU. `image` must not change until the result.

        Two frames can be in flight; a third waits for the first. Results may be read in any
        order, or never. The CPU engine runs the network before this returns.
        """
        head = head or self.head
        layout = self._validate_image(image)
        tensor = self._prepare_input(image, layout)
        lap("preprocess")
        wait_for_outputs = self._start_network(layout, tensor, head)
        wait_for_detections = self.detector.start_detection(image) if self.detector else None

        def run_tile(pixels: Image) -> Floats:
            return self._start_network(layout, self._prepare_input(pixels, layout), head)()

        def decode_outputs() -> Prediction:
            outputs = wait_for_outputs()
            lap("network")
            density = refine_density(
                image, layout, outputs, head, run_tile, self.settings.zoom_limit
            )
            lap("density")
            if wait_for_detections:
                detections = wait_for_detections()
            else:
                min_score = self.settings.min_score
                detections = head.decode_detections(outputs, layout.frame_wh, min_score)
            lap("boxes")
            return Prediction(density, detections, layout.frame_wh)

        return PendingPrediction(decode_outputs)

    def predict(
        self, image: Image, head: Head | None = None, lap: Lap = _ignore_stage
    ) -> Prediction:
        """Count the people in a uint8 BGR image of any size.

        `head` replaces the bundle's, so cameras with their own heads share an engine.
        """
        return self.start_prediction(image, head, lap).get_result()

    def close(self) -> None:
        for engine in self.engines:
            engine.close()

    def __enter__(self) -> "CrowdModel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
