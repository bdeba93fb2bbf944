"""A training run's settings, read from a TOML file such as `models/recipe.toml`.

`docs/lab.md` describes each key.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from edge_agent.common.schema import StrictModel
from edge_agent.common.versions import Version1
from edge_agent.datasets.labelled import LabelledImage
from edge_agent.datasets.reader import read_dataset
from edge_agent.errors import UserError
from edge_agent.trainer.losses.poisson import MEDIAN_WEIGHT
from edge_agent.trainer.settings import LossName

RECIPE = "recipe.toml"
"""A run keeps a copy of its recipe under this name."""

type Fraction = Annotated[float, Field(ge=0, le=1)]
type OptimizerName = Literal["muon", "adam", "adamw"]


class DataSelection(StrictModel):
    """Part of a labelled set."""

    paths: list[Path]
    """Directories, relative to the data directory."""
    names: str = ""
    """A regular expression that the start of a file's name must match."""
    empty: bool = False
    """Keep only the images that show nobody."""

    def select_images(
        self, images: Sequence[LabelledImage], splits: Sequence[str]
    ) -> list[LabelledImage]:
        """Return the matching `images` of `splits`. Raises `UserError` if there are none."""
        selected = [
            image
            for image in images
            if image.split in splits
            and re.match(self.names, image.path.name)
            and (image.shows_nobody or not self.empty)
        ]
        if not selected:
            raise UserError(f"{self.paths[0]}: no {' or '.join(splits)} images; check the recipe")
        return selected


class DataSource(DataSelection):
    """Data to train on, and its augmentation."""

    splits: tuple[str, ...] = ("train",)
    share: PositiveFloat = 1
    scale: tuple[PositiveFloat, PositiveFloat] = (0.5, 1.5)
    stretch: tuple[PositiveFloat, PositiveFloat] = (0.8, 1.25)
    tilt_deg: float = Field(14, ge=0, le=45)
    median_weight: float = Field(MEDIAN_WEIGHT, ge=0)
    label_weight: Fraction = 1
    max_box_aspect: PositiveFloat | None = None
    degrade: Fraction = 0.6
    signs: Fraction = 0.25
    scraps: Fraction = 0
    veils: Fraction = 0
    pale: Fraction = 0
    repeated_objects: Fraction = 0
    night_lights: Fraction = 0
    crowded: Fraction = 0
    aimed: Fraction = 0
    teacher_boxes: Path | None = None

    def ignore_wide_boxes(self, image: LabelledImage) -> LabelledImage:
        """Turn each box whose width over height exceeds `max_box_aspect` into an ignored region."""
        if self.max_box_aspect is None or (boxes := image.boxes_xyxy) is None:
            return image
        is_wide = boxes[:, 2] - boxes[:, 0] > self.max_box_aspect * (boxes[:, 3] - boxes[:, 1])
        ignored = np.vstack([image.ignore_xyxy, boxes[is_wide]])
        return replace(image, boxes_xyxy=boxes[~is_wide], ignore_xyxy=ignored)


class ValidationSet(DataSelection):
    """Data to validate on. Test splits cannot be named."""

    split: Literal["train", "validation"] = "validation"
    limit: PositiveInt = 100

    def read_subset(self, data_directory: Path) -> list[LabelledImage]:
        """Return at most `limit` evenly spaced images."""
        images = [image for path in self.paths for image in read_dataset(data_directory / path)]
        images = self.select_images(images, [self.split])
        return images[:: -(-len(images) // self.limit)]


class Recipe(StrictModel):
    version: Version1 = 1
    network: Literal["fast", "counter", "large", "efcn"] = "fast"
    loss: LossName = "poisson"
    optimiser: OptimizerName = "muon"
    distill: bool = False
    dot_noise_px: float = Field(0, ge=0)
    seed: int = Field(0, ge=0)
    steps: PositiveInt = 10_000
    max_minutes: PositiveFloat | None = None
    batch: PositiveInt = 8
    crop: int = Field(320, gt=0, multiple_of=32)
    last_crop: int | None = Field(None, gt=0, multiple_of=32)
    replay_crops: int = Field(0, ge=0)
    learning_rate: PositiveFloat = 1e-3
    decay_share: float = Field(0.6, gt=0, le=1)
    freeze_norms: bool = False
    validate_every: PositiveInt = 1000
    sources: dict[str, DataSource] = Field(min_length=1)
    checks: dict[str, ValidationSet] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_compatibility(self) -> Self:
        if self.loss != "poisson" and (self.distill or self.replay_crops):
            raise ValueError(f"`distill` and `replay_crops` need loss poisson, not {self.loss}")
        if self.last_crop and (self.replay_crops or self.max_minutes):
            raise ValueError("`last_crop` cannot be combined with `replay_crops` or `max_minutes`")
        return self

    def compute_progress(self, step: int, elapsed_s: float) -> float:
        """Return the finished fraction of the run, by steps or by time, whichever is larger."""
        return max(step / self.steps, elapsed_s / 60 / (self.max_minutes or np.inf))

    def get_batch_shape(self, step: int) -> tuple[int, int]:
        """Return a step's batch size and crop side. Every step has about as many pixels."""
        crop = self.last_crop if self.last_crop and 5 * step >= 4 * self.steps else self.crop
        return max(round(self.batch * (self.crop / crop) ** 2), 1), crop

    def read_training_images(self, data_directory: Path) -> dict[str, list[LabelledImage]]:
        """Return each source's images."""
        read_once, images = cache(read_dataset), {}
        for name, source in self.sources.items():
            candidates = [i for path in source.paths for i in read_once(data_directory / path)]
            selected = source.select_images(candidates, source.splits)
            images[name] = [source.ignore_wide_boxes(image) for image in selected]
        return images
