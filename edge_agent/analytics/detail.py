"""Measure an image's detail cell by cell, and compare it with the camera's own history."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edge_agent.common.array_file import Arrays
from edge_agent.common.arrays import Floats, Image

type Mask = NDArray[np.bool_]

COARSE_BAND, FINE_BANDS, TEXTURE_BAND = 0, slice(1, 4), 4
"""The fine bands are x, y and diagonal."""
CELL_PX = 16
_CELL_COUNT = 768
_WINDOW_CELLS = 5
"""The side of the smallest region whose visibility is judged: about a fifth of the image."""
_WINDOW = np.ones((_WINDOW_CELLS, _WINDOW_CELLS), np.uint8)
_SURVIVOR_COUNT = 3
_MIN_EDGE_CELLS = 6
_MIN_EDGE_ENERGY = 1.5
_NOISE_ENERGY_PER_LEVEL = 1.6
"""The diagonal band's energy for white noise with a deviation of one gray level."""
_RISE_TIME_S, _REPLACE_TIME_S = 300.0, 20.0
_REPLACE_RATIO = 0.4
_SHARP_ENERGY = 8.0
_OTHER_VIEW_GAIN, _OTHER_VIEW_FRACTION, _OTHER_VIEW_CORRELATION = 0.8, 0.2, 0.4
_SAME_HALF_CORRELATION = 0.7


@dataclass(frozen=True, eq=False)
class Detail:
    """Maps of (rows, columns) cells."""

    energy: Floats
    """(bands, rows, columns): the mean absolute second derivative, above the noise floor.

    `TEXTURE_BAND` instead holds the percentage of pixels that differ from their neighbour, which
    falls under blocking, pixelation and clipping although these keep the other bands' energy.
    """
    noise: Floats
    """The deviation of white noise that would explain the smoothest nearby cell."""
    brightness: Floats

    @classmethod
    def measure_image(cls, image: Image) -> "Detail":
        aspect = image.shape[1] / image.shape[0]
        columns, rows = (
            min(max(round(math.sqrt(_CELL_COUNT * ratio)), _WINDOW_CELLS), 64)
            for ratio in (aspect, 1 / aspect)
        )
        size_wh = columns * CELL_PX, rows * CELL_PX
        gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        samples = gray[:: max(len(gray) // (4 * rows), 1)]
        differs = cv2.compare(samples, np.roll(samples, 1, axis=1), cv2.CMP_NE)
        texture = cv2.resize(differs, (columns, rows), interpolation=cv2.INTER_AREA)
        if gray.shape[1] > 2 * size_wh[0]:
            gray = cv2.resize(gray, (2 * size_wh[0], 2 * size_wh[1]))
        gray = cv2.resize(gray, size_wh)
        small = _halve_image(_halve_image(gray))
        bands = [cv2.Laplacian(small, cv2.CV_16S)] + [
            cv2.Sobel(gray, cv2.CV_16S, *order) for order in ((2, 0), (0, 2), (1, 1))
        ]
        energy = np.stack([_average_cells(cv2.convertScaleAbs(band), rows) for band in bands])
        floor = _compute_quantile(energy.reshape(len(bands), -1), 0.05)[:, None, None]
        return cls(
            np.concatenate(
                [np.sqrt(np.maximum(energy**2 - floor**2, 0)), texture[None] / np.float32(2.55)]
            ),
            np.asarray(cv2.erode(energy[3], _WINDOW) / _NOISE_ENERGY_PER_LEVEL, np.float32),
            _average_cells(small, rows),
        )

    def is_unrelated_to(self, other: "Detail") -> bool:
        """Return whether this image has sharp regions, which show something else in `other`."""
        is_sharp = self.energy[FINE_BANDS][:2].min(axis=0) > _SHARP_ENERGY
        if is_sharp.mean() < _OTHER_VIEW_FRACTION or is_sharp.shape != other.noise.shape:
            return False
        if _has_matching_half(self.brightness, other.brightness):
            return False
        correlation = _compute_correlation(self.brightness[is_sharp], other.brightness[is_sharp])
        return correlation < _OTHER_VIEW_CORRELATION


@dataclass(frozen=True, eq=False)
class Comparison:
    ratio: Floats
    """(bands, rows, columns): each cell's energy over its reference."""
    has_edge: Mask
    """(bands, rows, columns): the cells whose reference has enough energy to show a loss."""
    gain: Floats
    """(rows, columns): the fraction of detail that is left around each cell, in the worst band."""
    added_noise: Floats
    """(rows, columns), in gray levels; 0 unless the noise has more than doubled."""


class DetailReference:
    """Each cell's energy in good visibility, once with people in it and once without.

    It never follows a gradual or regional loss, so a loss that takes days is still measured.
    """

    def __init__(self, arrays: Arrays) -> None:
        """Restore the result of `to_arrays`."""
        self._energy, self._is_known = arrays["energy"], arrays["is_known"]
        self._noise, self._brightness = arrays["noise"], arrays["brightness"]
        self.shape = self._noise.shape

    @classmethod
    def from_detail(cls, detail: Detail, is_occupied: Mask) -> "DetailReference":
        """Start from one clear image, whose cells `is_occupied` show people."""
        arrays: Arrays = {
            "energy": np.stack([detail.energy, detail.energy]),
            "is_known": np.stack([~is_occupied, is_occupied]),
            "noise": detail.noise.copy(),
            "brightness": detail.brightness,
        }
        return cls(arrays)

    def to_arrays(self) -> Arrays:
        """Return the state by name. It has a few values for each cell, and no pixels."""
        return {
            "energy": self._energy,
            "is_known": self._is_known,
            "noise": self._noise,
            "brightness": self._brightness,
        }

    def compare_detail(self, detail: Detail, is_occupied: Mask) -> Comparison:
        expected = np.where(is_occupied, self._energy[1], self._energy[0])
        median = _compute_quantile(expected.reshape(len(expected), -1), 0.5)
        edge_energy = np.maximum(median, _MIN_EDGE_ENERGY)[:, None, None]
        ratio, has_edge = detail.energy / np.maximum(expected, edge_energy), expected >= edge_energy
        # Any encoder flattens a plain floor, so texture is judged only where there are edges.
        has_edge[TEXTURE_BAND] = (ratio[FINE_BANDS][:2].max(axis=0) > 0.5) & has_edge[COARSE_BAND]
        # People and vehicles remove some edges of a region. Only lost visibility weakens all.
        windows = sliding_window_view(ratio, _WINDOW.shape, axis=(1, 2))
        survivors = np.sort(windows.reshape(*windows.shape[:3], -1))[..., -_SURVIVOR_COUNT]
        margin = _WINDOW_CELLS // 2
        edge_counts = np.stack(
            [
                cv2.boxFilter(band, -1, _WINDOW.shape, normalize=False)
                for band in has_edge.view(np.uint8)
            ]
        )[:, margin:-margin, margin:-margin]
        gain = np.full(self.shape, np.inf, np.float32)
        gain[margin:-margin, margin:-margin] = np.where(
            edge_counts >= _MIN_EDGE_CELLS, survivors, np.inf
        ).min(axis=0)
        gain = np.minimum(cv2.erode(gain, _WINDOW), 1)
        variance = np.where(detail.noise > 2 * self._noise, detail.noise**2 - self._noise**2, 0)
        added_noise = cv2.morphologyEx(np.sqrt(variance), cv2.MORPH_OPEN, _WINDOW)
        return Comparison(ratio, has_edge, gain, np.asarray(added_noise, np.float32))

    def find_known_cells(self, is_occupied: Mask) -> Mask:
        """Return the cells that have been seen before with their present occupancy."""
        return np.asarray(np.where(is_occupied, self._is_known[1], self._is_known[0]), bool)

    def correlate_structure(self, detail: Detail, is_occupied: Mask, region: Mask) -> float:
        """Return how well the coarse detail of `region` still follows the reference, up to 1.

        Cells with people are left out if enough others remain, since people move.
        """
        if (background := region & ~is_occupied & self._is_known[0]).sum() >= _WINDOW.size:
            region = background
        expected = np.where(is_occupied, self._energy[1], self._energy[0])[COARSE_BAND]
        return _compute_correlation(detail.energy[COARSE_BAND][region], expected[region])

    def is_other_view(self, detail: Detail, comparison: Comparison) -> bool:
        """Return whether the image is largely sharp, but unrelated to the reference where it is."""
        is_sharp = comparison.gain >= _OTHER_VIEW_GAIN
        if is_sharp.mean() < _OTHER_VIEW_FRACTION:
            return False
        if _has_matching_half(detail.brightness, self._brightness):
            return False
        correlation = max(
            _compute_correlation(detail.brightness[is_sharp], self._brightness[is_sharp]),
            self.correlate_structure(detail, np.zeros_like(is_sharp), is_sharp),
        )
        return correlation < _OTHER_VIEW_CORRELATION

    def update(
        self,
        detail: Detail,
        comparison: Comparison,
        is_occupied: Mask,
        is_trusted: Mask,
        elapsed_s: float,
    ) -> None:
        """Learn from the cells of `is_trusted`, after dividing their energy by the present gain."""
        target = detail.energy / np.maximum(comparison.gain, 0.01)
        rise, replace = (-math.expm1(-elapsed_s / t) for t in (_RISE_TIME_S, _REPLACE_TIME_S))
        for energy, is_known, is_current in zip(
            self._energy, self._is_known, (~is_occupied, is_occupied), strict=True
        ):
            # A cell that alone has lost its detail shows new content, such as a vacated bay.
            rate = rise * (detail.energy > energy) + replace * (target < _REPLACE_RATIO * energy)
            is_updated = is_current & is_trusted
            energy += (target - energy) * np.where(is_known, rate, 1) * is_updated
            is_known |= is_updated
        self._noise += (detail.noise - self._noise) * (replace * (detail.noise < self._noise))


def _has_matching_half(brightness: Floats, other: Floats) -> bool:
    """Return whether two (rows, columns) maps agree on one side, as under glare on the other."""
    row, column = len(brightness) // 2, brightness.shape[1] // 2
    return any(
        _compute_correlation(brightness[half].ravel(), other[half].ravel()) > _SAME_HALF_CORRELATION
        for half in (np.s_[:row, :], np.s_[row:, :], np.s_[:, :column], np.s_[:, column:])
    )


def _compute_correlation(a: Floats, b: Floats) -> float:
    a, b = a - a.mean(), b - b.mean()
    return float(a @ b) / max(math.sqrt(float(a @ a) * float(b @ b)), 1e-9)


def _halve_image(image: cv2.typing.MatLike) -> cv2.typing.MatLike:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _average_cells(image: cv2.typing.MatLike, rows: int) -> Floats:
    side = len(image) // rows
    sums = cv2.integral(image)[::side, ::side]
    return np.asarray(np.diff(np.diff(sums, axis=0), axis=1) / side**2, np.float32)


def _compute_quantile(values: Floats, fraction: float) -> Floats:
    """Return the nearest-rank quantile along the last axis, much faster than `np.quantile`."""
    return np.sort(values)[..., int(fraction * values.shape[-1])]
