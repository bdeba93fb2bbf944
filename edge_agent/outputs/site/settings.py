"""The config's `[peers.NAME]` and `[areas.NAME]` tables."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from edge_agent.analytics.settings import MAX_AREA_M2, AlertSettings, Label
from edge_agent.common.schema import StrictModel, read_text
from edge_agent.errors import UserError
from edge_agent.outputs.settings import is_loopback

_PART = re.compile(r"(?:([\w-]{1,40}):)?([\w-]{1,40})(?:/([\w-]{1,40}))?", re.ASCII)
_PEER_URL = re.compile(r"(?i:https?)://[^/@?#\s]+(/[^@?#\s]*)?")


class PeerSettings(StrictModel):
    url: str
    """The address of the peer's page, without a trailing slash."""
    label: Label = ""
    token: SecretStr | None = None
    token_file: Path | None = None
    ca_file: Path | None = None

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        # No message repeats the URL, which may hold a password.
        try:
            parts = urlsplit(url := url.strip())
            is_valid = _PEER_URL.fullmatch(url) and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError("write https://HOST:PORT, without a login or a query; see `token`")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _check_token(self) -> "PeerSettings":
        if self.token and self.token_file:
            raise ValueError("token and token_file are both set; remove one")
        parts = urlsplit(self.url)
        is_private = parts.scheme == "https" or is_loopback(parts.hostname or "")
        if (self.token or self.token_file) and not is_private:
            raise ValueError("http:// would send the token unencrypted; start url with https://")
        return self

    def read_token(self) -> str | None:
        """Return the token. Raises `UserError` if it is unreadable or cannot be a header."""
        if self.token_file:
            token = read_text(self.token_file).strip()
        else:
            token = self.token.get_secret_value().strip() if self.token else ""
        if not token.isprintable() or (self.token_file and not token):
            raise UserError(f"{self.token_file or 'token'} must hold one line: the token")
        return token or None


class AreaPart(NamedTuple):
    peer: str | None
    camera: str
    zone: str | None
    """None: the camera's whole view."""


class AreaSettings(StrictModel):
    label: Label = ""
    parts: tuple[str, ...] = Field(min_length=1, max_length=256)
    area_m2: float | None = Field(default=None, ge=0.1, le=MAX_AREA_M2)
    alerts: AlertSettings = AlertSettings()

    @field_validator("parts")
    @classmethod
    def _check_parts(cls, parts: tuple[str, ...]) -> tuple[str, ...]:
        for part in parts:
            if not _PART.fullmatch(part):
                raise ValueError(f"{part!r} is not CAMERA/ZONE, CAMERA or PEER:CAMERA/ZONE")
            if parts.count(part) > 1 or ("/" in part and part.partition("/")[0] in parts):
                raise ValueError(f"{part} would be counted twice; remove one entry")
        return parts

    @model_validator(mode="after")
    def _check_alerts(self) -> "AreaSettings":
        if self.alerts.motion_thresholds:
            raise ValueError("an area has no motion figures; set motion alerts on its zones")
        if self.alerts.density and "density" in self.alerts.model_fields_set and not self.area_m2:
            raise ValueError("alerts.density needs area_m2; set it, or use alerts.count")
        return self

    def parse_parts(self) -> dict[str, AreaPart]:
        """Return each entry of `parts` with its ids."""
        return {m[0]: AreaPart(*m.groups()) for m in map(_PART.fullmatch, self.parts) if m}
