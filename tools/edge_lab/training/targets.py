"""Turn head points and person boxes into a target for each cell of the network's grid."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from edge_agent.common.arrays import Floats
from edge_agent.datasets.labelled import LabelledImage, as_rows

_MIN_PERSON_HEIGHT_PX = 14
"""A boxed person who is shorter cannot be resolved, so no loss applies there."""
_BOX_CORE_FRACTION = 0.3
"""Cells this near a box's centre, as a fraction of its half-size, predict the box."""
_HEAD_SIGMA_FRACTION = 0.18
"""A head's standard deviation, as a fraction of its labelled size."""
_MIN_SIGMA_PX = 5


def _make_empty_rectangles() -> Floats:
    return as_rows([], 4)


@dataclass(frozen=True)
class Annotations:
    """Labels as rows that start with a rectangle's corners, so that one transform moves all."""

    heads: Floats = field(default_factory=_make_empty_rectangles)
    """(N, 4): each head's position, minus and plus one standard deviation."""
    boxes: Floats = field(default_factory=_make_empty_rectangles)
    unknown_density: Floats = field(default_factory=_make_empty_rectangles)
    unknown_boxes: Floats = field(default_factory=_make_empty_rectangles)
    teacher_cells: Floats = field(default_factory=lambda: as_rows([], 5))
    """(N, 5): the cells of a teacher's density map, each with its number of people."""

    @property
    def points_xy(self) -> Floats:
        return compute_centres(self.heads)

    def transform_rectangles(self, transform: Callable[[Floats], Floats]) -> Self:
        """Return a copy with `transform` applied to each (N, 4) array of corners."""
        arrays = (getattr(self, attribute.name) for attribute in fields(self))
        return type(self)(*(np.hstack([transform(a[:, :4]), a[:, 4:]]) for a in arrays))


def compute_centres(rectangles: Floats) -> Floats:
    """Return the (N, 2) centres of `rectangles`, whose rows start left, top, right, bottom."""
    return (rectangles[:, :2] + rectangles[:, 2:4]) / 2


def is_inside(points_xy: Floats, size_wh: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return which of the (N, 2) points lie inside an image of `size_wh`."""
    return np.asarray(((points_xy >= 0) & (points_xy < size_wh)).all(axis=1))


def build_annotations(image: LabelledImage) -> Annotations:
    """Decide which labels of an image are reliable for the density, and which for the boxes."""
    heads = np.tile(image.heads_xy, 2)
    if image.head_sizes_wh is not None:
        heads += _HEAD_SIGMA_FRACTION * np.hstack([-image.head_sizes_wh, image.head_sizes_wh])
    if image.boxes_xyxy is None:
        return Annotations(heads, unknown_boxes=as_rows([-1e5, -1e5, 1e5, 1e5], 4))
    boxes, ignore = image.boxes_xyxy, image.ignore_xyxy
    if image.points_xy is not None:
        return Annotations(heads, boxes, unknown_boxes=ignore)
    sizes, centres = boxes[:, 2:] - boxes[:, :2], compute_centres(boxes)
    inside = ((centres > boxes[:, None, :2]) & (centres < boxes[:, None, 2:])).all(axis=2)
    wide = sizes[:, 0] > sizes[:, 1]
    group = wide & (inside.sum(axis=1) > 3)
    # A wide box is a hand, a swimmer or a group, and a short one at the top edge is legs.
    headless = wide | ((boxes[:, 1] < 2) & (sizes[:, 1] < 1.6 * sizes[:, 0]))
    heads = heads + np.tile(sizes, 2) * np.array([-0.14, -0.06, 0.14, 0.06], np.float32)
    return Annotations(
        heads[~headless],
        boxes[~group],
        np.vstack([ignore, boxes[headless]]),
        np.vstack([ignore, boxes[group]]),
    )


def build_target_maps(
    annotations: Annotations, width: int, height: int, stride: int, label_weight: float = 1
) -> Floats:
    """Return (8, height / stride, width / stride), whose channels are:

    people, whether that is known, whether the absence of a box is known, the weight of the
    cell's box, and that box's four distances from the cell's centre, in cells.

    With a `label_weight` below 1, the teacher's cells supply the rest of the density, and all of
    it where the labels are unknown.
    """
    xs, ys = (np.arange(stride / 2, n, stride, dtype=np.float32) for n in (width, height))
    maps = np.zeros((8, len(ys), len(xs)), np.float32)
    boxes = annotations.boxes
    maps[0] = _render_density(annotations.heads, np.ones(len(annotations.heads)), xs, ys)
    tiny = boxes[boxes[:, 3] - boxes[:, 1] < _MIN_PERSON_HEIGHT_PX]
    around_tiny = tiny + np.array([-10, -10, 10, 10], np.float32)
    maps[1] = _mask_outside(np.vstack([annotations.unknown_density, around_tiny]), xs, ys)
    if label_weight < 1:
        cells = annotations.teacher_cells
        teacher_density = _render_density(cells[:, :4], cells[:, 4], xs, ys)
        maps[0] = teacher_density + label_weight * maps[1] * (maps[0] - teacher_density)
        maps[1] = 1

    clipped = np.clip(boxes, 0, [width, height] * 2).astype(np.float32)
    area, full_area = (np.prod(b[:, 2:] - b[:, :2], axis=1) for b in (clipped, boxes))
    usable = (area > 0.35 * full_area) & (clipped[:, 3] - clipped[:, 1] >= _MIN_PERSON_HEIGHT_PX)
    unknown = np.vstack([annotations.unknown_boxes, clipped[~usable & (area > 0)]])
    maps[2] = _mask_outside(unknown, xs, ys)
    nearest = np.ones_like(maps[0])
    for left, top, right, bottom in clipped[usable]:
        radius_x = max(_BOX_CORE_FRACTION * (right - left) / 2, 0.8 * stride)
        radius_y = max(_BOX_CORE_FRACTION * (bottom - top) / 2, 0.8 * stride)
        distance = ((xs - (left + right) / 2) / radius_x) ** 2
        distance = distance + (((ys - (top + bottom) / 2) / radius_y) ** 2)[:, None]
        rows, columns = np.nonzero(distance < nearest)
        nearest[rows, columns] = distance[rows, columns]
        x, y = xs[columns], ys[rows]
        maps[3, rows, columns] = max(len(rows), 1) ** -0.5
        sides = np.stack([x - left, y - top, right - x, bottom - y])
        maps[4:, rows, columns] = np.maximum(sides, 1) / stride
    return maps


def _mask_outside(rectangles: Floats, xs: Floats, ys: Floats) -> Floats:
    """Return (ys, xs): 1 for each cell centre that lies in no rectangle."""
    in_columns = (xs >= rectangles[:, 0:1]) & (xs <= rectangles[:, 2:3])
    in_rows = (ys >= rectangles[:, 1:2]) & (ys <= rectangles[:, 3:4])
    return np.asarray(in_rows.T.astype(np.float32) @ in_columns == 0, np.float32)


def _render_density(
    rectangles: Floats, masses: NDArray[np.floating], xs: Floats, ys: Floats
) -> Floats:
    """Return (ys, xs): a Gaussian that sums to its mass for each rectangle centred on the grid."""
    centres = compute_centres(rectangles)
    visible = is_inside(centres, (xs[0] + xs[-1], ys[0] + ys[-1]))
    sigmas = np.maximum(rectangles[:, 2:] - centres, _MIN_SIGMA_PX)[visible]
    profiles = []
    for axis, cells in enumerate((xs, ys)):
        distances = (cells - centres[visible, axis, None]) / sigmas[:, axis, None]
        profile = np.exp(-0.5 * np.minimum(distances**2, 60))
        profiles.append(profile / profile.sum(axis=1, keepdims=True))
    return np.asarray(
        (profiles[1].T * masses[visible].astype(np.float32)) @ profiles[0], np.float32
    )
