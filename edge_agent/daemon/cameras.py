"""Add, rotate and remove cameras, in the config file and in the running daemon."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from edge_agent.capture.geometry import rotate_point
from edge_agent.capture.source import Source
from edge_agent.daemon.config import CameraSettings, ConfigFile
from edge_agent.daemon.copy_on_write import CopyOnWriteMap
from edge_agent.daemon.frame_loop import FrameLoop
from edge_agent.daemon.learning import LearningService
from edge_agent.daemon.scenes import SceneManager
from edge_agent.errors import UserError
from edge_agent.outputs.status import Json

_CLOSE_TIMEOUT_S = 1.0
_POINT_DECIMALS = 10
"""Removes the floating-point error of `1 - x`, so that four quarter turns restore a point."""
_log = logging.getLogger(__name__)


def rotate_shapes(table: Json, degrees: int) -> Json:
    """Return a valid camera `table` with every shape rotated clockwise by `degrees`."""
    table = copy.deepcopy(table)
    shapes = [shape for key in ("zones", "masks", "lines") for shape in table.get(key, {}).values()]
    if calibration := table.get("calibration"):
        shapes.append(calibration)
        if degrees % 180:
            calibration["frame_size"].reverse()
    alerts = [region.get("alerts", {}) for region in (table, *table.get("zones", {}).values())]
    point_lists = [shape["points"] for shape in shapes] + [a.get("direction", []) for a in alerts]
    for point_list in point_lists:
        points = [rotate_point((float(x), float(y)), degrees) for x, y in point_list]
        point_list[:] = [[round(value, _POINT_DECIMALS) for value in point] for point in points]
    return table


class CameraManager:
    """Each method raises `UserError`, and then has changed neither the file nor the daemon.

    A name is in `sources` before it is in `scenes.cameras`, and leaves in the opposite order.
    """

    def __init__(
        self,
        file: ConfigFile,
        scenes: SceneManager,
        sources: CopyOnWriteMap[Source],
        create_source: Callable[[CameraSettings], Source],
        frame_loop: FrameLoop,
        learning: LearningService | None,
    ) -> None:
        self._file, self._scenes, self._sources = file, scenes, sources
        self._create_source, self._frame_loop, self._learning = create_source, frame_loop, learning

    def add_camera(self, name: str, table: Json) -> None:
        if self._file.has_source_override:
            raise UserError("--source runs one camera; start edge-agent with a config to add more")
        with self._pause_counting():
            # Names are also directories and Home Assistant ids, which may ignore letter case.
            names = {other.lower() for other in (*self._sources, *self._file.load().cameras)}
            if name.lower() in names:
                raise UserError(f"a camera with the id {name} exists; choose another id")
            # Some cameras take their password in the URL's path, so any source may be a secret.
            config = self._file.edit_table(["cameras", name], table, is_secret=True)
            source = self._register_camera(name, config.cameras[name])
        source.start()
        _log.info("%s: added, with the source %s", name, source.settings.address)

    def rotate_camera(self, name: str, rotate: int) -> None:
        """Set `rotate`, move the shapes with the image, and restart the camera."""
        with self._pause_counting():
            camera, previous_source = self._scenes.get_camera(name), self._sources[name]
            if not (saved := self._file.load().cameras.get(name)):
                raise UserError(f"{self._file.path} no longer has this camera; restart edge-agent")
            if rotate == saved.rotate == previous_source.settings.rotate:
                return
            if (fault := camera.state.fault) and fault.kind == "calibration":
                # The rotated view becomes the reference, which would end this fault unchecked.
                raise UserError(f"not rotated, because {fault.message}")
            keys = ["cameras", name]
            table = rotate_shapes(self._file.read_table(keys), rotate - saved.rotate)
            config = self._file.edit_table(keys, table | {"rotate": rotate})
            previous_source.stop()
            camera.close()
            if self._learning:
                self._learning.record_rotation(name, rotate - previous_source.settings.rotate)
            source = self._register_camera(name, config.cameras[name])
        previous_source.join(_CLOSE_TIMEOUT_S)  # A local device takes one reader at a time.
        source.start()
        _log.info("%s: rotate is now %d", name, rotate)

    def remove_camera(self, name: str) -> None:
        """End the camera's alerts and faults. Its history and state directory are kept."""
        with self._pause_counting():
            self._scenes.get_camera(name)
            if not all(_has_others(name, c) for c in (self._sources, self._file.load().cameras)):
                raise UserError("this is the only camera; add another before removing it")
            self._file.edit_table(["cameras", name], None)
            self._scenes.close_pipeline(name)
            self._sources[name].stop()
            del self._sources[name]
        _log.info("%s: removed", name)

    def _register_camera(self, name: str, settings: CameraSettings) -> Source:
        self._sources[name] = source = self._create_source(settings)
        self._scenes.open_pipeline(name, settings, reset_reference=True)
        return source

    @contextmanager
    def _pause_counting(self) -> Iterator[None]:
        """Exclude other edits, and frames in flight, which could start an alert after `close`."""
        with self._scenes.lock, self._frame_loop.pause_counting():
            yield
            if self._learning:
                self._learning.update_cameras()


def _has_others(name: str, cameras: Mapping[str, object]) -> bool:
    return any(other != name for other in cameras)
