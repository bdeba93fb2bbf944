"""The config's `[federation]` table: limits that a camera enforces on every request."""

from pathlib import Path

from pydantic import Field

from edge_agent.common.schema import StrictModel
from edge_agent.federation.privacy.accountant import epsilon_to_rho


def get_enrollment_path(state_dir: Path) -> Path:
    """Return the file whose presence means that the device is in a fleet."""
    return state_dir / "federation" / "enrolment.json"


class PrivacyBudget(StrictModel):
    epsilon: float = Field(default=1.0, ge=0.01, allow_inf_nan=True)
    """What each window may spend in its life. Infinity allows rounds without noise."""
    delta: float = Field(default=1e-5, ge=1e-15, le=1e-2)

    @property
    def rho(self) -> float:
        return epsilon_to_rho(self.epsilon, self.delta)


class FederationSettings(PrivacyBudget):
    enabled: bool = True
    """Take part once the device is enrolled."""
    pace_s: float = Field(default=30, ge=0.01, le=600)
    """An upload leaves this long after its request, for each pass over the windows."""
    max_local_epochs: int = Field(default=10, ge=1, le=100)
    """The camera declines a round that asks for more."""
