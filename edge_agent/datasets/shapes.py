"""What the exports of labeling tools have in common: named shapes, and images found by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from edge_agent.capture.images import list_files, read_image_size
from edge_agent.common.arrays import Floats
from edge_agent.datasets.labelled import LabelledImage, as_rows
from edge_agent.errors import UserError

_PERSON_WORDS = frozenset(
    {"person", "persons", "people", "pedestrian", "pedestrians", "human", "humans", "man", "men"}
    | {"woman", "women", "child", "children", "kid", "adult", "boy", "girl", "worker", "passenger"}
    | {"rider", "cyclist", "persona", "personne", "pessoa"}
)
_HEAD_WORDS = frozenset({"head", "heads", "face", "faces"})
_MIN_BODY_ASPECT = 1.5
"""Boxes without a class are heads if their median height over width is below this."""
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
"""Label Studio adds this to a file's name."""

Role = Literal["person", "head"]


@dataclass(frozen=True, eq=False)
class Shape:
    class_name: str
    """Empty if the export has no classes, and the class id if it has only ids."""
    corners_xyxy: Floats
    """Both corners are equal for a point."""
    is_crowd: bool = False

    @classmethod
    def from_points(cls, class_name: str, points: object, *, is_crowd: bool = False) -> "Shape":
        """Return the bounding box of (N, 2) `points`. Raises `ValueError` if they are invalid."""
        rows = as_rows(points, 2)
        return cls(class_name, np.concatenate([rows.min(axis=0), rows.max(axis=0)]), is_crowd)

    @classmethod
    def from_xywh(cls, class_name: str, xywh: object, *, is_crowd: bool = False) -> "Shape":
        """Return the box whose left, top, width and height are `xywh`."""
        corner, size = as_rows(xywh, 4).reshape(2, 2)
        return cls.from_points(class_name, [corner, corner + size], is_crowd=is_crowd)


@dataclass(frozen=True, eq=False)
class AnnotatedImage:
    path: Path
    split: str
    shapes: list[Shape]
    canvas_wh: tuple[float, float] | None = None
    """The image size that the shapes refer to, if the export states it."""
    is_normalized: bool = False
    """`canvas_wh` is a unit of measure, such as (100, 100) for percentages, and has no aspect."""

    def compute_scale(self) -> Floats:
        """Return the factors from `corners_xyxy` to the image's pixels. Raises `UserError`."""
        if not self.canvas_wh or min(self.canvas_wh) <= 0:
            return np.ones(4, np.float32)
        width, height = read_image_size(self.path)
        scale_x, scale_y = width / self.canvas_wh[0], height / self.canvas_wh[1]
        if not self.is_normalized and not 0.98 < scale_x / scale_y < 1.02:
            raise UserError(
                f"{self.path}: is {width}x{height} upright, but was labelled at "
                f"{self.canvas_wh[0]:g}x{self.canvas_wh[1]:g}; use the images of the export"
            )
        return np.array([scale_x, scale_y] * 2, np.float32)


@dataclass(frozen=True, eq=False)
class Export:
    images: list[AnnotatedImage]
    declared_classes: Sequence[str] = ()


@dataclass
class ClassSelection:
    """Decides which classes are people, and records the outcome."""

    requested_names: Sequence[str] = ()
    """Empty: the classes whose names mean a person or a head."""
    counted: Counter[str] = field(default_factory=Counter)
    ignored: Counter[str] = field(default_factory=Counter)

    def get_role(self, name: str) -> Role | None:
        """Return what the class `name` marks, or None if it is not selected as people."""
        words = _split_words(name)
        is_head = bool(words & _HEAD_WORDS)
        if self.requested_names:
            is_selected = name.casefold() in (n.casefold() for n in self.requested_names)
        else:
            is_selected = name in ("", "0") or (
                bool(words) and words <= _PERSON_WORDS | _HEAD_WORDS
            )
        return None if not is_selected else "head" if is_head else "person"

    def is_person_name(self, name: str) -> bool:
        """Whether a free-form value is a class of people. A number may be any other id."""
        return bool(name) and not name.isdecimal() and self.get_role(name) is not None

    def select_people(self, export: Export, origin: Path) -> list[LabelledImage]:
        """Return the export's images with only their people. Raises `UserError`."""
        shapes = [shape for image in export.images for shape in image.shapes]
        counts = Counter(shape.class_name for shape in shapes)
        roles = {name: self.get_role(name) for name in (*export.declared_classes, *counts)}
        if "0" in roles and not self.requested_names and not "".join(roles).isdecimal():
            roles["0"] = None  # Id 0 is a person only where no class has a name.
        self._check_roles(roles, counts, origin)
        if roles.get(""):
            sizes = [np.diff(s.corners_xyxy.reshape(2, 2), axis=0)[0] for s in shapes]
            is_tall = [height >= _MIN_BODY_ASPECT * width for width, height in sizes if width]
            is_relative = any(image.is_normalized for image in export.images)
            roles[""] = "person" if is_relative or 2 * sum(is_tall) >= len(is_tall) else "head"
        # Where people have both a body and a head, the more complete kind gives the count.
        totals = Counter(roles[shape.class_name] for shape in shapes)
        counted_role: Role = "head" if totals["head"] > totals["person"] else "person"
        for name, count in counts.items():
            (self.counted if roles[name] == counted_role else self.ignored)[name] += count
        names = {name for name, role in roles.items() if role == counted_role}
        has_points = counted_role == "head" or any(
            _is_point(shape) for shape in shapes if shape.class_name in names
        )
        return [_build_image(i, names, counted_role, has_points=has_points) for i in export.images]

    def _check_roles(
        self, roles: dict[str, Role | None], counts: Counter[str], origin: Path
    ) -> None:
        known = {name.casefold() for name in roles}
        unknown = [name for name in self.requested_names if name.casefold() not in known]
        unclear = [n for n in counts if not roles[n] and _split_words(n) & _PERSON_WORDS]
        if unknown:
            cause = f"no class is named {unknown[0]!r}"
        elif roles and not any(roles.values()):
            cause = "no class is named `person` or `head`"
        elif unclear and not self.requested_names:
            cause = f"cannot tell whether the class {unclear[0]!r} is people"
        elif "" in counts and len(counts) > 1 and not self.requested_names:
            cause = f"{counts['']} shapes have no class"
        else:
            return
        listing = ", ".join(repr(name) for name in list(roles)[:20] if name) or "none"
        raise UserError(
            f"{origin}: {cause} (classes: {listing}); rename the classes, "
            "or list those that are people in `labels import --classes`"
        )


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))


def _is_point(shape: Shape) -> bool:
    return bool((shape.corners_xyxy[:2] == shape.corners_xyxy[2:]).all())


def _build_image(
    image: AnnotatedImage, names: set[str], role: Role, *, has_points: bool
) -> LabelledImage:
    shapes = [shape for shape in image.shapes if shape.class_name in names]
    scale = image.compute_scale()
    boxes = as_rows([s.corners_xyxy for s in shapes if not s.is_crowd], 4) * scale
    crowds = as_rows([s.corners_xyxy for s in shapes if s.is_crowd], 4) * scale
    labelled = LabelledImage(image.path, image.split, boxes_xyxy=boxes, ignore_xyxy=crowds)
    if not has_points:
        return labelled
    points = (boxes[:, :2] + boxes[:, 2:]) / 2 if role == "head" else labelled.heads_xy
    return LabelledImage(image.path, image.split, as_rows(points, 2), ignore_xyxy=crowds)


def strip_upload_prefix(name: str) -> str:
    """Return the file `name` without the prefix that Label Studio adds to an upload."""
    return _UPLOAD_PREFIX.sub("", name)


class ImageFinder:
    """Finds the images that label files name, which is often by a path on another machine."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def paths(self) -> list[Path]:
        return list_files(self.root)

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in self.paths:
            paths[path.stem].append(path)
        return paths

    def find_image(self, name: str, label_path: Path, directories: Iterable[Path] = ()) -> Path:
        """Look in `directories`, beside `label_path`, and then anywhere. Raises `UserError`."""
        relative = PurePosixPath(name.replace("\\", "/"))
        if not relative.is_absolute() and ".." not in relative.parts:
            for directory in (*directories, label_path.parent):
                if (directory / relative).is_file():
                    return directory / relative
        stems = (relative.name, relative.stem, strip_upload_prefix(relative.stem))
        matches = next(filter(None, map(self._paths_by_stem.get, stems)), [])
        if not matches:
            raise UserError(
                f"{label_path}: no image {relative.name!r} below {self.root}; "
                "export with the images, or copy them there"
            )

        def count_common_parts(path: Path) -> int:
            return len(set(path.parts) & {*relative.parts, *label_path.parts})

        best, *others = sorted(matches, key=count_common_parts, reverse=True)
        if others and count_common_parts(others[0]) == count_common_parts(best):
            raise UserError(f"{label_path}: {name!r} may be {best} or {others[0]}; remove one")
        return best
