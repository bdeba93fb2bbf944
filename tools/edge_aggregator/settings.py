"""The aggregator's directory and its `aggregator.toml`."""

from pathlib import Path

from pydantic import Field

from edge_agent.common.schema import StrictModel, load_settings
from edge_agent.common.versions import Version1
from edge_agent.errors import UserError
from edge_aggregator.strategy import TrainingSettings

SETTINGS_VERSION = 1


class VersionedSettings(StrictModel):
    version: Version1 = SETTINGS_VERSION


class AggregatorSettings(VersionedSettings):
    owner_key: str = Field(pattern="^[0-9a-f]{64}$")
    """The public half, which checks rosters and the owner's commands."""
    host: str = Field(default="127.0.0.1", pattern=r"^[\w.:-]+$")
    port: int = Field(default=7443, ge=0, le=65535)
    page_port: int = Field(default=7444, ge=0, le=65535)
    every_h: float = Field(default=24, gt=0)
    """The time from the start of one run to the start of the next."""
    gather_s: float = Field(default=60, ge=0)
    """How long a run that could start waits for cameras that are offline."""
    deadline_s: float = Field(default=10, gt=0)
    """How long a camera may take over any step but its upload."""
    upload_deadline_s: float = Field(default=90, gt=0)
    """For each pass over a camera's windows. It must exceed twice the cameras' `pace_s`."""
    reconnect_s: float = Field(default=3, ge=0)
    """How long a step waits for a camera whose connection broke."""
    training: TrainingSettings = TrainingSettings()


class ServerPaths:
    """The files in an aggregator's state directory."""

    def __init__(self, path: Path) -> None:
        self.path, self.settings_path = path, path / "aggregator.toml"
        self.certificate, self.key = path / "certificate.pem", path / "key.pem"
        self.password, self.roster = path / "password", path / "roster.pb"
        self.database = path / "state.sqlite"

    def load_settings(self) -> AggregatorSettings:
        if not self.settings_path.exists():
            raise UserError(
                f"{self.path} is not an aggregator's directory; name it with --state, "
                "or make one with `edge-aggregator init`"
            )
        return load_settings(AggregatorSettings, self.settings_path)


def join_address(host: str, port: int) -> str:
    """Return HOST:PORT, with brackets around an IPv6 `host`."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
