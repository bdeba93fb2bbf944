"""The config file: typed settings, and edits made from the page."""

import hashlib
import os
import re
import socket
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, field_validator, model_validator

from edge_agent.analytics.settings import Id, SceneSettings
from edge_agent.capture.settings import SourceSettings
from edge_agent.common.schema import StrictModel, parse_settings, read_text, read_toml
from edge_agent.common.storage import describe_storage_remedy, write_atomically
from edge_agent.daemon.toml_edit import edit_toml
from edge_agent.engines.settings import ModelSettings
from edge_agent.errors import UserError
from edge_agent.federation.settings import FederationSettings
from edge_agent.outputs.restream.settings import RestreamSettings
from edge_agent.outputs.settings import (
    HistorySettings,
    IncidentSettings,
    MqttSettings,
    NotificationSettings,
    WebSettings,
)
from edge_agent.outputs.site.settings import AreaSettings, PeerSettings
from edge_agent.trainer.settings import LearningSettings

CONFIG_VERSION = 1
MAX_CAMERAS = 16
NOTHING_TO_WATCH = "has no camera; add [cameras.main] with a `source`, or [peers.NAME] with a `url`"


def get_default_state_directory() -> Path:
    if directories := os.environ.get("STATE_DIRECTORY"):
        return Path(directories.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "edge-agent"


def _get_host_id() -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname().split(".")[0])
    return name.strip("-")[:40] or "edge-agent"


class CameraSettings(SceneSettings, SourceSettings):
    """A `[cameras.NAME]` table."""


class Config(StrictModel):
    version: int = Field(default=CONFIG_VERSION, ge=1)
    device: Id = Field(default_factory=_get_host_id)
    """Names this device in MQTT topics."""
    state_dir: Path = Field(default_factory=get_default_state_directory)
    model: ModelSettings = ModelSettings.model_validate({})
    web: WebSettings = WebSettings()
    mqtt: MqttSettings | None = None
    restream: RestreamSettings | None = None
    history: HistorySettings = HistorySettings()
    incidents: IncidentSettings = IncidentSettings()
    notifications: dict[Id, NotificationSettings] = Field(default={}, max_length=32)
    learning: LearningSettings = LearningSettings.model_validate({})
    federation: FederationSettings = FederationSettings.model_validate({})
    cameras: dict[Id, CameraSettings] = Field(default={})
    peers: dict[Id, PeerSettings] = Field(default={}, max_length=64)
    areas: dict[Id, AreaSettings] = Field(default={}, max_length=64)

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, values: Any) -> Any:
        version = values.get("version") if isinstance(values, dict) else None
        if isinstance(version, int) and version > CONFIG_VERSION:
            raise ValueError(f"version {version} is newer than this program; upgrade edge-agent")
        return values

    @field_validator("cameras", mode="before")
    @classmethod
    def _check_camera_count(cls, cameras: Any) -> Any:
        if isinstance(cameras, dict) and len(cameras) > MAX_CAMERAS:
            raise ValueError(
                f"{len(cameras)} cameras exceed the limit of {MAX_CAMERAS} for one device; "
                f"move {len(cameras) - MAX_CAMERAS} to another device"
            )
        return cameras

    @model_validator(mode="after")
    def _check_notification_filters(self) -> "Config":
        """A misspelled id would silence a receiver."""
        for name, receiver in self.notifications.items():
            for camera in receiver.cameras:
                is_local = camera in self.cameras or camera in self.areas
                if not is_local and camera.partition(":")[0] not in self.peers:
                    raise ValueError(
                        f"notifications.{name}.cameras lists {camera}, which would be no camera; "
                        "correct or remove that entry"
                    )
        return self

    @model_validator(mode="after")
    def _check_site(self) -> "Config":
        """A peer's cameras and zones are checked once it answers."""
        urls = [peer.url for peer in self.peers.values()]
        for name, peer in self.peers.items():
            if name == self.device:
                raise ValueError(f"peers.{name} has this device's id; change it or `device`")
            if urls.count(peer.url) > 1:
                raise ValueError(f"peers.{name}.url is also another peer's; remove one")
        for name, area in self.areas.items():
            for text, part in area.parse_parts().items():
                camera = self.cameras.get(part.camera)
                is_local = camera and (not part.zone or part.zone in camera.zones)
                if not (part.peer in self.peers if part.peer else is_local):
                    kind = "peer" if part.peer else "zone" if camera else "camera"
                    raise ValueError(
                        f"areas.{name}.parts lists {text}, which would name no {kind}; "
                        "correct or remove that entry"
                    )
        return self

    def camera_dir(self, camera: str) -> Path:
        """Return the directory for one camera's state. It may not exist yet."""
        return self.state_dir / "cameras" / camera


def load_config(path: Path) -> Config:
    """Return a file's settings. Raises `UserError` that names each wrong key and its fix."""
    return ConfigFile(path).load()


class ConfigFile:
    """A config file, with command-line overrides of its keys."""

    def __init__(self, path: Path, *, source: str | None = None, **tables: dict[str, Any]) -> None:
        self.path, self._tables = path, tables
        self._source = _resolve_source(source, Path.cwd()) if source else None
        self._camera = "main"
        self._optional = False

    @classmethod
    def for_source(cls, source: str, **tables: dict[str, Any]) -> "ConfigFile":
        """Keep what is drawn on a bare source in a file of its own, made at the first edit."""
        source = _resolve_source(source, Path.cwd())
        settings = parse_settings(SourceSettings, {"source": source}, "options")
        camera = (
            f"camera-{hashlib.sha256(settings.build_url(login=False).encode()).hexdigest()[:6]}"
        )
        file = cls(get_default_state_directory() / f"{camera}.toml", source=source, **tables)
        file._camera, file._optional = camera, True
        return file

    def load(self) -> Config:
        return self._parse_values({} if self._is_unwritten() else read_toml(self.path).unwrap())

    def load_runnable(self) -> Config:
        config = self.load()
        if not config.cameras and not config.peers:
            raise UserError(f"{self.path} {NOTHING_TO_WATCH}")
        if self._source:
            # A typo on the command line ends the command. In the file, it is one camera's fault.
            next(iter(config.cameras.values())).check()
        return config

    @property
    def has_source_override(self) -> bool:
        return self._source is not None

    def read_table(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return the table at `keys` as written, without overrides; empty if it is missing."""
        table: dict[str, Any] = {} if self._is_unwritten() else read_toml(self.path).unwrap()
        for key in keys:
            table = table.get(key, {})
        return table

    def edit_table(
        self, keys: Sequence[str], value: dict[str, Any] | None, *, is_secret: bool = False
    ) -> Config:
        """Replace the table at `keys`, or remove it, and return the settings that result.

        The file is read afresh, so edits made by hand survive. Raises `UserError`, and then
        leaves the file as it was. `is_secret` removes the file's permissions for other users.
        """
        is_new = self._is_unwritten()
        text = f"version = {CONFIG_VERSION}\n" if is_new else read_text(self.path)
        text, values = edit_toml(text, keys, value, self.path)
        config = self._parse_values(values)
        try:
            mode = 0o600 if is_new else stat.S_IMODE(self.path.stat().st_mode)
            mode &= ~stat.S_IRWXO if is_secret else mode
            write_atomically(self.path.resolve(), text.encode(), mode)
        except OSError as error:
            raise UserError(
                f"{self.path}: cannot be saved ({error.strerror}); "
                f"{describe_storage_remedy(error.errno, self.path.resolve().parent)}"
            ) from None
        return config

    def _is_unwritten(self) -> bool:
        return self._optional and not self.path.exists()

    def _parse_values(self, values: dict[str, Any]) -> Config:
        for name, keys in self._tables.items():
            if isinstance(table := values.setdefault(name, {}), dict):
                table.update(keys)
        directory = self.path.absolute().parent
        cameras = values.setdefault("cameras", {})
        if not isinstance(cameras, dict) or not all(isinstance(c, dict) for c in cameras.values()):
            raise UserError(f"{self.path}: give each camera a table such as [cameras.gate]")
        if self._source:
            if len(cameras) > 1:
                raise UserError(f"{self.path} has several cameras; leave out --source")
            camera = cameras.setdefault(next(iter(cameras), self._camera), {})
            if camera.get("source", self._source) != self._source:
                for key in ("username", "password", "password_file"):
                    camera.pop(key, None)  # One camera's login is never sent to another.
            camera["source"] = self._source
        for camera in cameras.values():
            if isinstance(camera.get("source"), str):
                camera["source"] = _resolve_source(camera["source"], directory)
        config: Config = _resolve_paths(parse_settings(Config, values, self.path), directory)
        return config


def _resolve_source(source: str, directory: Path) -> str:
    text = source.strip()
    if not text or text.isdecimal():
        return source
    path = directory / os.path.expanduser(text)  # noqa: PTH111 (Path's own raises for unknown users)
    return str(path) if ":" not in text or os.path.exists(path) else source  # noqa: PTH110


def _resolve_paths(value: Any, directory: Path) -> Any:
    """Return the settings with every relative path starting from `directory`."""
    if isinstance(value, Path):
        return directory / os.path.expanduser(value)  # noqa: PTH111
    if isinstance(value, dict):
        return {key: _resolve_paths(item, directory) for key, item in value.items()}
    if isinstance(value, BaseModel):
        explicit_fields = {key: getattr(value, key) for key in value.model_fields_set}
        return value.model_copy(update=_resolve_paths(explicit_fields, directory))
    return value
