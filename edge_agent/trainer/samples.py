"""The frames that one camera keeps, with their labels and cached features beside them."""

import hashlib
import io
import math
import os
import re
import shutil
import time
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path
from typing import Annotated, Literal

import cv2
import numpy as np
from pydantic import AfterValidator, Field

from edge_agent.capture.images import read_image
from edge_agent.common.arrays import PIXEL_ZERO, Floats, Image
from edge_agent.common.records import JsonRecord
from edge_agent.common.schema import parse_settings
from edge_agent.common.storage import write_atomically
from edge_agent.common.versions import Version1, check_format_version
from edge_agent.datasets.labelled import LabelledImage
from edge_agent.engines.geometry import Layout
from edge_agent.errors import UserError
from edge_agent.federation.privacy.ledger import WINDOW_S
from edge_agent.trainer.labeling import MAX_POINTS
from edge_agent.trainer.settings import LearningSettings

_EXPIRY_WARNING_S = 14 * 86_400
MAX_EXTRA_FRAMES = 2000
"""Room for labelled, imported and hand-picked frames, beyond `max_frames`."""
_NAME = re.compile(r"(\d{1,12})-(\d{1,12})-[0-9a-f]{12}")
NormalizedCoordinate = Annotated[float, Field(ge=0, le=1)]
Version2 = Annotated[int, AfterValidator(lambda version: check_format_version(version, 2))]


class Label(JsonRecord):
    version: Version1 = 1
    by: Literal["operator", "import", "model"]
    points: list[tuple[NormalizedCoordinate, NormalizedCoordinate]] = Field(max_length=MAX_POINTS)
    """Each head's x and y, as fractions of the frame's width and height."""


class ModelLabel(Label):
    """The large model's label. Format 1 came from the serving model, and has no `disagreement`."""

    version: Version2 = 2
    disagreement: float | None = Field(default=None, ge=0)
    """The absolute difference, in people, from the serving bundle's own count."""


@dataclass(frozen=True)
class Sample:
    """Its files are `NAME.jpg`, `NAME.json`, `NAME.model.json` and `NAME.TRUNK.npz`.

    The name is `TAKEN-KEPT-DIGEST`, with both times in seconds since 1970.
    """

    directory: Path
    name: str

    def _get_path(self, suffix: str) -> Path:
        return self.directory / f"{self.name}.{suffix}"

    @property
    def taken_s(self) -> int:
        return int(self.name.split("-")[0])

    @property
    def kept_s(self) -> int:
        return int(self.name.split("-")[1])

    @property
    def window(self) -> int:
        return self.taken_s // WINDOW_S

    @property
    def corrected(self) -> bool:
        """Whether people, not the model, labelled it."""
        return self._get_path("json").exists()

    @property
    def label_file(self) -> Path:
        return self._get_path("json" if self.corrected else "model.json")

    def has_image(self) -> bool:
        return self._get_path("jpg").exists()

    def load_image(self) -> Image:
        return read_image(self._get_path("jpg"))

    def load_label(self) -> Label | None:
        return (Label if self.corrected else ModelLabel).load(self.label_file)

    def set_label(self, label: Label) -> None:
        # Two files, so that the model's label can never replace an operator's.
        label.save(self._get_path("model.json" if label.by == "model" else "json"))

    def _get_cache_path(self, trunk_hash: str) -> Path:
        return self._get_path(f"{trunk_hash[:16]}.npz")

    def has_features(self, trunk_hash: str) -> bool:
        return self._get_cache_path(trunk_hash).exists()

    def load_features(self, trunk_hash: str, compute: Callable[[Image], Floats]) -> Floats:
        """Return the cached features, or compute them and drop those of other trunks."""
        try:
            with np.load(self._get_cache_path(trunk_hash)) as cache:
                return np.asarray(cache["features"], np.float32)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            features = compute(self.load_image()).astype(np.float16)
        for stale in self.directory.glob(f"{self.name}.*.npz"):
            stale.unlink(missing_ok=True)
        packed = io.BytesIO()
        np.savez(packed, features=features)  # Uncompressed: each fleet round reads it again.
        write_atomically(self._get_cache_path(trunk_hash), packed.getvalue())
        return features.astype(np.float32)

    def erase_files(self) -> None:
        for file in self.directory.glob(f"{self.name}.*"):
            file.unlink(missing_ok=True)


class SampleStore:
    """Every file is replaced whole, so any number of processes may use one directory."""

    def __init__(self, camera_dir: Path, settings: LearningSettings) -> None:
        self.directory, self._settings = camera_dir / "samples", settings

    def list_samples(self) -> list[Sample]:
        """Return the samples in the order in which they were taken."""
        samples = [Sample(self.directory, name) for name in self._list_names()]
        return sorted(samples, key=lambda sample: (sample.taken_s, sample.name))

    def _list_names(self) -> list[str]:
        # Plain strings: an import lists the directory for each frame, and paths are slow to make.
        files = os.listdir(self.directory) if self.directory.is_dir() else []  # noqa: PTH208
        return [f[:-4] for f in files if f.endswith(".jpg") and _NAME.fullmatch(f[:-4])]

    def find_sample(self, name: str) -> Sample | None:
        found = _NAME.fullmatch(name) and (self.directory / f"{name}.jpg").exists()
        return Sample(self.directory, name) if found else None

    def save_frame(
        self, image: Image, max_pixels: int, now_s: float, taken_s: float | None = None
    ) -> Sample:
        """Store a frame, no larger than the network sees it. The same frame is stored once."""
        if image.shape[0] * image.shape[1] > max_pixels:
            image = Layout.fit((image.shape[1], image.shape[0]), 1, max_pixels).prepare(image)
        jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()
        digest, names = hashlib.sha256(jpeg).hexdigest()[:12], self._list_names()
        if duplicate_name := next((name for name in names if name.endswith(digest)), None):
            return Sample(self.directory, duplicate_name)
        if len(names) >= (limit := self._settings.max_frames + MAX_EXTRA_FRAMES):
            raise UserError(f"{limit} frames are kept already; erase some")
        name = f"{max(int(now_s if taken_s is None else taken_s), 0)}-{int(now_s)}-{digest}"
        write_atomically(self.directory / f"{name}.jpg", jpeg)
        return Sample(self.directory, name)

    def get_expiry_time_s(self, sample: Sample) -> float:
        """Return the Unix time at which `sample` is erased. It depends on no other frame."""
        settings = self._settings
        unlabelled_s = (
            math.inf if sample.corrected else settings.max_frames * settings.sample_every_s
        )
        return sample.kept_s + min(settings.keep_days * 86_400, unlabelled_s)

    def describe_expiring_labels(self, now_s: float) -> str | None:
        """Return a warning if people's labels expire within 14 days of `now_s`, or else None."""
        remaining_s = [
            self.get_expiry_time_s(s) - now_s for s in self.list_samples() if s.corrected
        ]
        if not (count := sum(seconds < _EXPIRY_WARNING_S for seconds in remaining_s)):
            return None
        return (
            f"labelled frames that will be erased within 14 days: {count}, the first in "
            f"{max(min(remaining_s), 0) / 86_400:.1f} days; to keep them, raise "
            f"learning.keep_days={self._settings.keep_days:g}"
        )

    def delete_expired(self, now_s: float, *, corrected_too: bool) -> None:
        """Erase the expired frames; those that people labelled only if `corrected_too`."""
        names = set()
        for sample in self.list_samples():
            if now_s >= self.get_expiry_time_s(sample) and (corrected_too or not sample.corrected):
                sample.erase_files()
            else:
                names.add(sample.name)
        # A killed writer's temporary files may hold pixels too.
        for file in self.directory.glob("*"):
            if file.name.split(".")[0] not in names and _get_age_s(file, now_s) > 3600:
                file.unlink(missing_ok=True)

    def erase_files(self) -> int:
        """Erase every frame, label and feature, and return the number of frames."""
        count = len(self.list_samples())
        if self.directory.exists():
            shutil.rmtree(self.directory)
        return count


def _get_age_s(file: Path, now_s: float) -> float:
    try:
        return now_s - file.stat().st_mtime
    except FileNotFoundError:
        return 0


_MARGIN = 0.1
"""Public sets have a few points just outside the image. Further out, the labels are wrong."""


def import_images(
    samples: SampleStore,
    images: Iterable[LabelledImage],
    mask: Callable[[Image], Image],
    max_pixels: int,
) -> int:
    """Keep each image, painted by `mask`, and return how many labels are new or changed.

    Images without a time share one privacy window, as they may all show the same people.
    A label that an operator has corrected stays.
    """
    now_s, count = time.time(), 0
    for image in images:
        pixels = read_image(image.path)
        size = np.array(pixels.shape[1::-1])
        points = image.heads_xy / size
        if len(points) and np.median(np.abs(points - 0.5).max(axis=1)) > 0.5 + _MARGIN:
            raise UserError(f"{image.path}: its points lie outside it; give them in its own pixels")
        points = np.clip(points, 0, 1)
        # What a mask hides, or what is unlabelled, is painted out together with its points.
        visible = mask(np.zeros_like(pixels))[..., 0] == 0
        if image.region is not None:
            visible &= image.region
        for left, top, right, bottom in np.maximum(image.ignore_xyxy, 0).astype(int):
            visible[top:bottom, left:right] = False
        pixels = np.where(visible[..., None], pixels, np.uint8(PIXEL_ZERO))
        x, y = (points * (size - 1)).round().astype(int).T
        values = {"by": "import", "points": points[visible[y, x]].round(5).tolist()}
        label = parse_settings(Label, values, image.path)

        taken_s = image.taken.replace(tzinfo=UTC).timestamp() if image.taken else None
        sample = samples.save_frame(pixels, max_pixels, now_s, taken_s)
        old = sample.load_label()
        if old != label and not (old and old.by == "operator"):
            sample.set_label(label)
            count += 1
    return count
