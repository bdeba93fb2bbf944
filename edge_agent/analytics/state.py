"""What a camera's pipeline publishes to other threads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from edge_agent.analytics.events import Event
from edge_agent.analytics.lines import LineFlow
from edge_agent.analytics.optical_flow import FlowField
from edge_agent.analytics.settings import LEVELS, SceneSettings
from edge_agent.analytics.zones import WHOLE_VIEW, Occupancy
from edge_agent.capture.frame import Fault
from edge_agent.common.arrays import Image
from edge_agent.engines.prediction import Prediction


class IncompletePrediction(Prediction):
    """A prediction that misses people. It may be drawn, but its count must not be reported."""


@dataclass(frozen=True, eq=False)
class FrameResult:
    """A frame and its occupancy by zone. Nobody may write to its arrays."""

    image: Image
    """With privacy masks applied."""
    prediction: Prediction
    """Without the people under any mask."""
    zones: Mapping[str, Occupancy]
    """Every value is None for a zone that a `degraded` or `rotated` fault affects."""
    arrived_s: float
    walkers: FlowField | None = None
    """Where people walk, and their velocities."""
    line_flows: Mapping[str, LineFlow] = field(default_factory=dict)
    """By line id, where known."""

    @property
    def is_complete(self) -> bool:
        """Whether the count of the whole view is known."""
        return self.zones[WHOLE_VIEW].count is not None


@dataclass(frozen=True, eq=False)
class CameraState:
    """A consistent view of a camera, for any thread. Without a result, the count is unknown."""

    scene: SceneSettings
    result: FrameResult | None = None
    fault: Fault | None = None
    """The most severe fault."""
    alerts: tuple[Event, ...] = ()
    crossings: Mapping[tuple[str, str], int] = field(default_factory=dict)
    fps: float = 0.0
    overload: Fault | None = None
    """Set while the frame rate is too low, even if `fault` is another. Lines are then unknown."""
    not_armed: Mapping[str, str] = field(default_factory=dict)
    """By zone id, why no alert level can be evaluated."""
    settings_error: str | None = None
    """The first written setting that has no effect, and the remedy."""

    def get_occupancy(self, zone: str) -> Occupancy:
        return (self.result.zones.get(zone) if self.result else None) or Occupancy()

    def get_level(self, zone: str) -> str | None:
        """Return the highest active level of `zone`, or "normal" only if it is known to be."""
        levels = [
            a.name for a in self.alerts if a.type == "alert" and (a.zone or WHOLE_VIEW) == zone
        ]
        occupancy = self.get_occupancy(zone)
        is_evaluated = occupancy.count is not None and zone not in self.not_armed
        if self.scene.alerts_by_zone[zone].motion_thresholds and not occupancy.motion:
            is_evaluated = False
        return max(levels, key=LEVELS.index, default="normal" if is_evaluated else None)
