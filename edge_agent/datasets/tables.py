"""CSV files as people and spreadsheets save them: head points, and a fleet's cameras."""

import csv
import io
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from edge_agent.common.schema import read_text
from edge_agent.datasets.labelled import LabelledImage, as_rows
from edge_agent.datasets.shapes import ClassSelection
from edge_agent.errors import UserError

_SPLITS = {name: name for name in ("train", "validation", "test", "newcomer")}
_SPLITS |= {"val": "validation", "valid": "validation"}
_THOUSANDS = re.compile(r"[1-9]\d?[,.]\d{3}")
_DAYS = ("%Y/%m/%d", "%d.%m.%Y", "%d %b %Y")
_SLASH_DATE = re.compile(r"(\d\d?)/(\d\d?)/\d{4}\b")
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")


@dataclass(frozen=True)
class Row:
    file: Path
    line: int
    cells: dict[str, str]
    day_formats: tuple[str, ...] = _DAYS

    def build_error(self, text: str) -> UserError:
        """Return an error that prefixes `text` with this row's file and line."""
        return UserError(f"{self.file}, line {self.line}: {text}")

    def find_image(self) -> Path:
        """Return the file in the `image` column, in any Unicode form. Raises `UserError`."""
        name = self.cells["image"].replace("\\", "/")
        # macOS stores the accents of file names as separate characters.
        for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
            if os.path.isfile(path := self.file.parent / spelling):  # noqa: PTH113 (never raises)
                return path
        raise self.build_error(f"no image {self.cells['image']!r}; give its path from this file")

    def parse_number(self, column: str, decimal_marks: set[str]) -> float:
        """1,024 and 1.024 are fractions only if the file's other numbers show that they are."""
        text = self.cells[column]
        if _THOUSANDS.fullmatch(text) and decimal_marks != {text[-4]}:
            raise self.build_error(
                f"{column} is {text!r}, which is ambiguous; do not group thousands"
            )
        try:
            value = float(re.sub(r"[,.\s](?=\d{3}[,.])", "", text).replace(",", "."))
        except ValueError:
            value = math.nan
        if not abs(value) < 1e6:
            raise self.build_error(f"{column} is {text!r}; give a number of pixels")
        return value

    def parse_time(self) -> datetime | None:
        """Return the time in UTC. 01/02/2027 is refused unless other rows settle its order."""
        if not (text := self.cells.get("taken")):
            return None
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
            return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
        for day, clock in product(self.day_formats, _CLOCKS):
            with suppress(ValueError):
                return datetime.strptime(text, f"{day} {clock}")
        raise self.build_error(f"taken is {text!r}; write it as 2027-01-31 14:05:00")

    def apply_metadata(self, image: LabelledImage) -> LabelledImage:
        """Return the image with this row's split, camera and time, where it has them."""
        split = self.cells.get("split", image.split)
        if split.lower() not in _SPLITS:
            raise self.build_error(f"split is {split!r}; use train, validation, test or newcomer")
        camera = self.cells.get("camera", image.camera)
        return replace(image, split=_SPLITS[split.lower()], camera=camera, taken=self.parse_time())


def read_table(path: Path) -> list[Row]:
    """Return the rows below the header, which is the first line with a column named `image`."""
    text = read_text(path)
    for delimiter in ",;\t":
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t"
        )
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}; save it as CSV") from None
        for index, (_, cells) in enumerate(lines):
            header = [cell.lower() for cell in cells]
            if "image" in header and len(header) > 1:
                rows = [_build_row(path, header, *row) for row in lines[index + 1 :] if any(row[1])]
                _check_camera_spellings(rows)
                day_formats = _infer_day_formats(rows)
                return [replace(row, day_formats=day_formats) for row in rows]
    raise UserError(f"{path}: no header; begin with `image,x,y` or `image,camera,taken,split`")


def _build_row(path: Path, header: list[str], line: int, cells: list[str]) -> Row:
    row = Row(path, line, dict(zip(header, cells + [""] * len(header), strict=False)))
    if any(cells[len(header) :]):
        raise row.build_error(
            "more values than columns; use decimal points, and quote commas in names"
        )
    return row


def _infer_day_formats(rows: Sequence[Row]) -> tuple[str, ...]:
    """Add the one order of day and month that a number over 12 shows the table to use."""
    dates = [date for row in rows if (date := _SLASH_DATE.match(row.cells.get("taken", "")))]
    is_day_first, is_month_first = (any(int(date[i]) > 12 for date in dates) for i in (1, 2))
    if is_day_first == is_month_first:
        return _DAYS
    return (*_DAYS, "%d/%m/%Y" if is_day_first else "%m/%d/%Y")


def _check_camera_spellings(rows: Sequence[Row]) -> None:
    """Raise `UserError` if a spreadsheet's autocorrection has made one camera into two."""
    spellings: dict[str, str] = {}
    for row in rows:
        name = row.cells.get("camera", "")
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")
        if spellings.setdefault(key, name) != name:
            raise row.build_error(
                f"camera is {name!r}, but {spellings[key]!r} above; spell it alike"
            )


def has_points(rows: Sequence[Row]) -> bool:
    """Return whether `rows` have a coordinate column."""
    return bool(rows) and bool({"x", "y"} & rows[0].cells.keys())


def read_points(rows: Sequence[Row], classes: ClassSelection) -> Iterator[LabelledImage]:
    """A row for each head. A row without x and y marks an image with nobody in it."""
    if rows and not {"x", "y"} <= rows[0].cells.keys():
        raise UserError(f"{rows[0].file}: the header needs the columns image, x and y")
    texts = (row.cells[axis] for row in rows for axis in "xy")
    fractions = (re.search(r"([,.])\d+$", t) for t in texts if not _THOUSANDS.fullmatch(t))
    marks = {fraction[1] for fraction in fractions if fraction}
    class_column = _find_class_column(rows, classes)
    by_image = defaultdict(list)
    for row in rows:
        by_image[row.find_image()].append(row)
    for path, own in by_image.items():
        heads = [row for row in own if row.cells["x"] or row.cells["y"]]
        if class_column:
            for name in (row.cells[class_column] for row in heads):
                (classes.counted if classes.get_role(name) else classes.ignored)[name] += 1
            heads = [row for row in heads if classes.get_role(row.cells[class_column])]
        dots = [(row.parse_number("x", marks), row.parse_number("y", marks)) for row in heads]
        yield own[0].apply_metadata(LabelledImage(path, "train", as_rows(dots, 2)))


def _find_class_column(rows: Sequence[Row], classes: ClassSelection) -> str | None:
    """Return the column that names people's class, since `label` may as well hold a note."""
    for column in ("class", "label", "category"):
        if any(classes.is_person_name(row.cells.get(column, "")) for row in rows):
            return column
    return None


def assign_fleet(rows: Sequence[Row], images: Sequence[LabelledImage]) -> Iterator[LabelledImage]:
    """Yield the images that a fleet's table names, with their camera, time and split."""
    unused = {image.path: image for image in images}
    for row in rows:
        for column in ("camera", "taken", "split"):
            if not row.cells.get(column):
                raise row.build_error(f"no {column}; each row needs image, camera, taken and split")
        if row.find_image() not in unused:
            raise row.build_error(f"{row.cells['image']!r} has no labels or is listed twice")
        yield row.apply_metadata(unused.pop(row.find_image()))
