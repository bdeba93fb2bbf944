"""JSON exports: COCO, Label Studio and VGG Image Annotator (VIA), which also writes CSV."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from edge_agent.capture.images import IMAGE_SUFFIXES
from edge_agent.common.schema import read_text
from edge_agent.datasets.labelled import infer_split
from edge_agent.datasets.shapes import AnnotatedImage, ClassSelection, Export, ImageFinder, Shape

_VIA_CLASS_KEYS = ("class", "label", "labels", "category", "type", "object", "name")


def read_coco(path: Path, finder: ImageFinder) -> Export:
    """Read the boxes of the COCO JSON file `path`, whose images `finder` locates."""
    document, root = json.loads(read_text(path)), finder.root
    names = {category["id"]: str(category["name"]) for category in document["categories"]}
    shapes = defaultdict(list)
    for label in document["annotations"]:
        name, is_crowd = names[label["category_id"]], bool(label.get("iscrowd"))
        shapes[label["image_id"]].append(Shape.from_xywh(name, label["bbox"], is_crowd=is_crowd))
    subset = path.stem.removeprefix("instances_").removeprefix("person_keypoints_")
    split = infer_split(subset if subset != path.stem else str(path.parent.relative_to(root)))
    # COCO's own annotations come with subsets whose images were not downloaded.
    is_original = subset != path.stem and ((root / subset).is_dir() or subset[-4:].isdecimal())
    is_original &= not (root / "images").is_dir() or subset == "images"
    images = []
    for image in document["images"]:
        image_path, size_wh = root / subset / image["file_name"], None
        if not is_original:
            directories = (root / "images" / subset, root / "images")
            image_path = finder.find_image(image["file_name"], path, directories)
            size_wh = float(image.get("width") or 0), float(image.get("height") or 0)
        images.append(AnnotatedImage(image_path, split, shapes[image["id"]], size_wh))
    # Roboflow declares the project's name as a parent category, which no shape has.
    parents = {c.get("supercategory") for c in document["categories"]} - {"person"}
    return Export(images, [name for name in names.values() if name not in parents])


def read_label_studio(path: Path, finder: ImageFinder) -> Export:
    """Read the JSON or JSON-MIN export. Tasks that were skipped or never done are left out."""
    document, images = json.loads(read_text(path)), []
    for task in document if isinstance(document, list) else [document]:
        if "data" in task:
            annotations = [a for a in task.get("annotations", []) if not a.get("was_cancelled")]
            if not annotations:
                continue
            results = max(annotations, key=lambda a: a.get("updated_at") or "")["result"]
            # A region whose class is a separate control has two results with one id.
            regions: dict[object, dict[str, Any]] = defaultdict(dict)
            for index, result in enumerate(results):
                regions[result.get("id", index)].update(result.get("value", {}))
            values = list(regions.values())
        else:
            lists = (value for value in task.values() if isinstance(value, list))
            values = [value for items in lists for value in items if isinstance(value, dict)]
        shapes = [_parse_label_studio_shape(v) for v in values if {"x", "points"} & v.keys()]
        image_path = finder.find_image(_get_task_image(task.get("data", task)), path)
        images.append(AnnotatedImage(image_path, "train", shapes, (100, 100), is_normalized=True))
    return Export(images)


def _get_task_image(data: dict[str, Any]) -> str:
    for value in data.values():
        # A local file is `/data/local-files/?d=PATH`, and a cloud URL may have a signature.
        name = unquote(str(value).split("?d=")[-1].split("?")[0])
        if name.lower().endswith(tuple(IMAGE_SUFFIXES)):
            return name
    raise ValueError("a task has no image")


def _parse_label_studio_shape(value: dict[str, Any]) -> Shape:
    name = next((str(v[0]) for key, v in value.items() if key.endswith("labels") and v), "")
    if "points" in value:
        return Shape.from_points(name, value["points"])
    # A keypoint has a `width` too, which is its marker's. An ellipse is given by its center.
    size = (value["width"], value["height"]) if "height" in value else (0, 0)
    return Shape.from_xywh(name, [value["x"], value["y"], *size])


def read_via_json(path: Path, finder: ImageFinder) -> Export:
    """Read the annotations or the project file of VIA 1 or 2."""
    document, regions = json.loads(read_text(path)), {}
    for entry in document.get("_via_img_metadata", document).values():
        items = entry["regions"]
        regions[entry["filename"]] = list(items.values() if isinstance(items, dict) else items)
    return _build_via_export(regions, path, finder)


def read_via_csv(path: Path, finder: ImageFinder) -> Export:
    """Read the regions of the VIA CSV file `path`, whose images `finder` locates."""
    regions: dict[str, list[dict[str, Any]]] = {}
    for row in csv.DictReader(io.StringIO(read_text(path).lstrip("#"))):
        items = regions.setdefault(row["filename"], [])
        if shape := json.loads(row["region_shape_attributes"]):
            attributes = json.loads(row["region_attributes"])
            items.append({"shape_attributes": shape, "region_attributes": attributes})
    return _build_via_export(regions, path, finder)


def _build_via_export(
    regions: dict[str, list[dict[str, Any]]], path: Path, finder: ImageFinder
) -> Export:
    # VIA has no classes, only attributes that users name themselves.
    pairs = {pair for items in regions.values() for r in items for pair in _list_attributes(r)}
    keys = sorted(key for key, value in pairs if ClassSelection().is_person_name(value))
    keys += sorted(k for k, v in pairs if k.casefold() in _VIA_CLASS_KEYS and not v.isdecimal())
    split, images = infer_split(str(path.parent.relative_to(finder.root))), []
    for name, items in regions.items():
        shapes = []
        for region in items:
            class_name = dict(_list_attributes(region)).get(keys[0], "") if keys else ""
            shapes.append(_parse_via_shape(class_name, region["shape_attributes"]))
        images.append(AnnotatedImage(finder.find_image(name, path), split, shapes))
    return Export(images)


def _list_attributes(region: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in region.get("region_attributes", {}).items():
        is_checkbox = isinstance(value, dict)
        text = " ".join(k for k, is_set in value.items() if is_set) if is_checkbox else str(value)
        if text.strip():
            yield key, text.strip()


def _parse_via_shape(class_name: str, shape: dict[str, Any]) -> Shape:
    if "all_points_x" in shape:
        points = np.transpose([shape["all_points_x"], shape["all_points_y"]])
        return Shape.from_points(class_name, points)
    if "cx" in shape:  # A point, a circle or an ellipse.
        center, radii = (
            np.array([shape["cx"], shape["cy"]]),
            [shape.get(k, 0) for k in ("rx", "ry")],
        )
        return Shape.from_points(class_name, [center - radii, center + radii])
    return Shape.from_xywh(class_name, [shape[key] for key in ("x", "y", "width", "height")])
