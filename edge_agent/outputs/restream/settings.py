"""The config's `[restream]` table."""

from typing import Literal

from pydantic import Field, SecretStr, model_validator

from edge_agent.analytics.settings import Id
from edge_agent.capture.settings import PasswordSettings, SourceSettings


class RestreamSettings(PasswordSettings):
    url: SecretStr
    username: str | None = None
    cameras: tuple[Id, ...] = ()
    """Empty: every camera."""
    view: Literal["overlay", "heat"] = "overlay"
    width: int = Field(default=960, ge=160, le=3840, multiple_of=8)
    height: int = Field(default=540, ge=120, le=3840, multiple_of=2)
    fps: int = Field(default=10, ge=1, le=30)
    bitrate_kbps: int = Field(default=1500, ge=100, le=50_000)
    hardware: bool = True

    @model_validator(mode="after")
    def _check_url(self) -> "RestreamSettings":
        # No message repeats the URL, which may hold a password.
        try:
            url = self.build_server().build_url(login=False)
        except ValueError:
            url = ""
        if not url.startswith("rtsp://") or set(url) & set("?# "):
            raise ValueError("write url as rtsp://HOST:PORT, and a login in username and password")
        if (self.password or self.password_file) and not self.username:
            raise ValueError("a password is set without username; set both")
        return self

    def build_server(self) -> SourceSettings:
        """Return the server's address and login, which follow the rules of a camera's."""
        return SourceSettings(
            source=self.url.get_secret_value().strip().rstrip("/"),
            username=self.username,
            password=self.password,
            password_file=self.password_file,
        )
