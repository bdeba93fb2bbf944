"""The config's `[web]`, `[mqtt]`, `[history]`, `[incidents]` and `[notifications.NAME]` tables."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from edge_agent.capture.frame import FaultKind
from edge_agent.capture.settings import PasswordSettings
from edge_agent.common.schema import StrictModel, read_text


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _check_host(host: str) -> str:
    if not host or host.count(":") == 1 or set(host) & set("/@ []"):
        raise ValueError("give only a name or an IP address; the port has its own key")
    return host


def _check_topic(topic: str) -> str:
    if not all(topic.split("/")) or set(topic) & set("+#$\0"):
        raise ValueError("write a topic such as site/crowd, without +, #, $ or empty levels")
    return topic


def _normalize_origin(origin: str) -> str:
    """Return `origin` as a browser sends it."""
    origin = origin.strip().lower().removesuffix("/")
    if not re.fullmatch(r"https?://[a-z0-9.-]+(:[0-9]{1,5})?", origin):
        raise ValueError("write an origin such as https://wall.example:8443, without a path")
    return origin.removesuffix(":443" if origin.startswith("https") else ":80")


_Host = Annotated[str, AfterValidator(_check_host)]
_Topic = Annotated[str, Field(max_length=200), AfterValidator(_check_topic)]


class _Endpoint(PasswordSettings):
    certificate: Path | None = None
    key: Path | None = None

    @model_validator(mode="after")
    def _check_key_has_certificate(self) -> "_Endpoint":
        if self.key and not self.certificate:
            raise ValueError("key is set without certificate; set both")
        return self


class WebSettings(_Endpoint):
    host: _Host = "127.0.0.1"
    port: int = Field(default=8080, ge=0, le=65535)
    """0: any free port."""
    stream_fps: float = Field(default=10, ge=0.1, le=60)
    stream_width: int = Field(default=1080, ge=160, le=4096)
    embed_origins: tuple[Annotated[str, AfterValidator(_normalize_origin)], ...] = ()
    """The web sites that may show the page in a frame, or a stream in an image."""


class MqttSettings(_Endpoint):
    host: _Host
    port: int | None = Field(default=None, ge=1, le=65535)
    username: str | None = None
    tls: bool | None = None
    """None: on, unless the broker is on this device and no certificate is named."""
    ca_file: Path | None = None
    prefix: _Topic = "edge-agent"
    interval_s: float = Field(default=1, ge=0.1, le=3600)
    home_assistant: bool = False
    discovery_prefix: _Topic = "homeassistant"

    @model_validator(mode="after")
    def _check_password_has_username(self) -> "MqttSettings":
        if (self.password or self.password_file) and not self.username:
            raise ValueError("a password is set without username; set both")
        return self

    @property
    def uses_tls(self) -> bool:
        if self.tls is None:
            return bool(self.ca_file or self.certificate) or not is_loopback(self.host)
        return self.tls

    @property
    def broker_port(self) -> int:
        return self.port or (8883 if self.uses_tls else 1883)


class HistorySettings(StrictModel):
    minute_days: int = Field(default=30, ge=1, le=366)
    hour_days: int = Field(default=730, ge=1, le=3660)


class IncidentSettings(StrictModel):
    max_megabytes: float = Field(default=500, ge=1, le=100_000)
    video: bool = False
    video_before_s: float = Field(default=30, ge=0, le=120)
    video_after_s: float = Field(default=30, ge=1, le=300)
    video_days: float = Field(default=7, gt=0, le=366)


class NotificationSettings(StrictModel):
    url: SecretStr | None = None
    url_file: Path | None = None
    ca_file: Path | None = None
    cameras: tuple[str, ...] = ()
    """Empty: every camera."""
    min_level: Literal["busy", "warning", "critical"] = "busy"
    faults: bool | tuple[str, ...] = True
    forecasts: bool = True
    relayed: bool = True
    """Whether to send the events that peers raise."""
    cooldown_s: float = Field(default=0, ge=0, le=86_400)
    escalate_after_s: float = Field(default=0, ge=0, le=86_400)
    """Above 0, the receiver gets only the incidents that stay unacknowledged for this long."""
    image: Literal["heat", "overlay", "plain"] | None = None

    @field_validator("faults")
    @classmethod
    def _check_fault_kinds(cls, faults: bool | tuple[str, ...]) -> bool | tuple[str, ...]:
        if isinstance(faults, tuple) and not set(faults) <= set(get_args(FaultKind)):
            raise ValueError(f"write true, false or a list of {', '.join(get_args(FaultKind))}")
        return faults

    @model_validator(mode="after")
    def _check_url(self) -> "NotificationSettings":
        if (self.url is None) == (self.url_file is None):
            raise ValueError("set either url or url_file")
        if self.url is not None and not re.match(r"[\w+.-]+://", self.read_url()):
            raise ValueError("url has no scheme; start it with https:// or one of Apprise's")
        return self

    def read_url(self) -> str:
        """Return the URL, which may hold secrets. Raises `UserError` if its file is unreadable."""
        if self.url_file:
            return read_text(self.url_file).strip()
        return self.url.get_secret_value().strip() if self.url else ""
