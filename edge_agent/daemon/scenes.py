"""The cameras, and edits that reach both the config file and the running camera."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from edge_agent.analytics.arming import check_scene_edit
from edge_agent.analytics.camera import CameraPipeline
from edge_agent.analytics.events import Event
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.viewpoint import ViewpointMonitor
from edge_agent.common.array_file import ArrayFile
from edge_agent.daemon.config import CameraSettings, Config, ConfigFile
from edge_agent.daemon.copy_on_write import CopyOnWriteMap
from edge_agent.daemon.stored_walks import open_self_calibration
from edge_agent.daemon.viewpoints import compute_calibration_digest, create_viewpoint_monitor
from edge_agent.errors import UserError
from edge_agent.outputs.status import Json


class SceneManager:
    def __init__(self, file: ConfigFile, config: Config, emit: Callable[[Event], None]) -> None:
        self._file, self._config, self._emit = file, config, emit
        self.lock = threading.Lock()
        """Held during each edit of the config file, and each change to `cameras`."""
        self.cameras = CopyOnWriteMap[CameraPipeline]()
        self._viewpoints: dict[str, ViewpointMonitor | None] = {}
        for name, settings in config.cameras.items():
            self.open_pipeline(name, settings, reset_reference=False)

    def get_camera(self, name: str) -> CameraPipeline:
        if not (camera := self.cameras.get(name)):
            raise UserError(f"the camera {name} has been removed")
        return camera

    def open_pipeline(self, name: str, settings: CameraSettings, *, reset_reference: bool) -> None:
        """Add or replace `cameras[name]`. `reset_reference` ignores its stored view."""
        self._viewpoints[name] = viewpoint = create_viewpoint_monitor(
            self._get_viewpoint_path(name), settings, reset_reference=reset_reference
        )
        walks_path = self._config.camera_dir(name) / "walks.json"
        calibration = open_self_calibration(
            walks_path, settings.rotate, discard_stored=reset_reference
        )
        visibility_path = self._config.camera_dir(name) / "visibility.safetensors"
        self.cameras[name] = CameraPipeline(
            name,
            settings,
            self._emit,
            viewpoint,
            self_calibration=calibration,
            visibility_file=ArrayFile(visibility_path, discard_stored=reset_reference),
            live=settings.kind != "recording",
        )

    def close_pipeline(self, name: str) -> None:
        """Remove `cameras[name]`, and end its alerts and faults."""
        camera = self.cameras[name]
        del self.cameras[name], self._viewpoints[name]
        camera.close()

    def edit_table(
        self,
        camera: str,
        keys: Sequence[str],
        table: Json | None,
        check_precondition: Callable[[SceneSettings], None] | None = None,
    ) -> None:
        with self.lock:
            self.get_camera(camera)
            if check_precondition:
                # The file may have been edited by hand. Applying it lets the client read it.
                self._apply_config(camera, self._file.load())
                check_precondition(self.cameras[camera].state.scene)
            check_scene_edit(self.cameras[camera].state.scene, keys, table)
            self._apply_config(camera, self._file.edit_table(["cameras", camera, *keys], table))

    def accept_view(self, camera: str) -> None:
        with self.lock:
            self.get_camera(camera).reset_references()
            self._apply_scene(camera, self.cameras[camera].state.scene, new_view=True)

    def _apply_config(self, camera: str, config: Config) -> None:
        scene, previous_scene = config.cameras.get(camera), self.cameras[camera].state.scene
        if scene is None:
            raise UserError(f"{self._file.path} no longer has this camera; restart edge-agent")
        if scene != previous_scene:
            digests = map(compute_calibration_digest, (scene, previous_scene))
            self._apply_scene(camera, scene, new_view=len(set(digests)) > 1)

    def _apply_scene(self, camera: str, scene: SceneSettings, *, new_view: bool) -> None:
        if new_view:
            self._viewpoints[camera] = create_viewpoint_monitor(
                self._get_viewpoint_path(camera), scene, reset_reference=True
            )
        self.cameras[camera].apply_settings(scene, self._viewpoints[camera])

    def _get_viewpoint_path(self, camera: str) -> Path:
        return self._config.camera_dir(camera) / "viewpoint.safetensors"
