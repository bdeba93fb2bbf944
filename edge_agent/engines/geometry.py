"""How a frame of any size becomes the network's input, and how its cells map back."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edge_agent.common.arrays import PIXEL_ZERO, Floats, Image

MAX_PIXELS = 1024 * 1024
"""By default, a larger frame is scaled down to this area."""
MIN_PIXELS = 896 * 672
"""A smaller frame is scaled up towards this area, since its heads are too small."""
_MAX_ENLARGEMENT = 2.0


@dataclass(frozen=True)
class Layout:
    """A frame scaled to `content_wh`, at the top left of an input of `input_wh`.

    The content is a whole number of cells, so the cells tile the frame exactly, and
    dropping the padding's cells loses no count.
    """

    frame_wh: tuple[int, int]
    content_wh: tuple[int, int]
    input_wh: tuple[int, int]

    @classmethod
    def fit(
        cls, frame_wh: tuple[int, int], multiple: int, max_pixels: int = MAX_PIXELS
    ) -> "Layout":
        """Scale `frame_wh` to at most about `max_pixels`, and pad its sides to a `multiple`."""
        area = frame_wh[0] * frame_wh[1]
        target_area = min(max(area, MIN_PIXELS), max_pixels)
        scale = min(math.sqrt(target_area / area), _MAX_ENLARGEMENT)
        w, h = (max(round(side * scale / 8), 1) * 8 for side in frame_wh)
        return cls(frame_wh, (w, h), (w + -w % multiple, h + -h % multiple))

    def prepare(self, image: Image, out: Image | None = None) -> Image:
        """Return the network's input: `out` if given, otherwise a new array or `image` itself."""
        (w, h), (input_w, input_h) = self.content_wh, self.input_wh
        if out is None:
            if image.shape[:2] == (h, w) == (input_h, input_w):
                return np.ascontiguousarray(image)
            out = np.empty((input_h, input_w, 3), np.uint8)
        pixels: cv2.typing.MatLike = image
        while pixels.shape[1] >= 2 * w and pixels.shape[0] >= 2 * h:
            # Halving averages every pixel, as INTER_AREA does, at a fraction of its cost.
            pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
        if pixels.shape[:2] == (h, w):
            out[:h, :w] = pixels
        else:
            cv2.resize(pixels, (w, h), dst=out[:h, :w])
        out[h:] = out[:h, w:] = PIXEL_ZERO
        return out

    def crop(self, grid: Floats) -> Floats:
        """Drop the padding's cells from a (rows, columns, ...) output of the network."""
        stride = self.input_wh[1] // len(grid)
        return grid[: self.content_wh[1] // stride, : self.content_wh[0] // stride]


def resize_density(density: Floats, size_wh: tuple[int, int]) -> Floats:
    """Return the map on another grid. Each cell is distributed by overlap, so the sum is kept."""
    rows, columns = density.shape
    resized_rows: Floats = _compute_overlaps(size_wh[1], rows) @ density
    return np.asarray(resized_rows @ _compute_overlaps(size_wh[0], columns).T)


def _compute_overlaps(new: int, old: int) -> Floats:
    """Return (new, old): the fraction of each old cell that lies in each new one."""
    edges = np.linspace(0, old, new + 1)[:, None]
    return np.diff(np.clip(edges - np.arange(old), 0, 1), axis=0).astype(np.float32)
