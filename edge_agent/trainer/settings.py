"""The config's `[learning]` table."""

from typing import Literal

from pydantic import Field

from edge_agent.common.schema import StrictModel

LossName = Literal["poisson", "noisycc", "bayesian", "l2"]
DEFAULT_LOSS: LossName = "l2"
"""Of a camera's own head."""
FLEET_LOSS: LossName = "poisson"
"""Of the fleet's gradients. Its step size was chosen with this one."""
MIN_LABELLED = 8
"""No personal head is fitted to fewer frames: too many would pass the held-out check by chance."""


class LearningSettings(StrictModel):
    keep_frames: bool = False
    """Keep frames on the device to label and learn from."""
    sample_every_s: float = Field(600, ge=1)
    max_frames: int = Field(500, ge=1, le=10_000)
    """An unlabelled frame is erased once this many sampling intervals have passed."""
    keep_days: float = Field(180, gt=0, le=36_500)
    """Every frame, labelled or not, is erased at this age."""
    self_label: bool = False
    """Let the large model label the frames that people did not."""
    train_every_h: float = Field(6, gt=0)
    """Training runs this often, if the labels or the fleet's weights have changed."""
    loss: LossName = DEFAULT_LOSS
    max_temperature_c: float = 80
    min_free_memory_mb: int = Field(800, ge=0)
