"""Keep each camera's self-calibration evidence across restarts."""

import logging
from pathlib import Path

from pydantic import Field

from edge_agent.analytics.self_calibration import MAX_WALKS, SelfCalibration
from edge_agent.analytics.walks import Walk
from edge_agent.common.records import JsonRecord
from edge_agent.common.versions import Version1
from edge_agent.errors import UserError

_log = logging.getLogger(__name__)


class StoredWalks(JsonRecord):
    version: Version1 = 1
    rotate: int
    walks: list[Walk] = Field(max_length=MAX_WALKS)


def open_self_calibration(path: Path, rotate: int, *, discard_stored: bool) -> SelfCalibration:
    """Return a camera's self-calibration, which saves its walks at `path`."""

    def save_walks(walks: list[Walk]) -> None:
        try:
            StoredWalks(rotate=rotate, walks=walks).save(path)
        except OSError as error:
            _log.warning("%s: %s; a restart will lose these walks", path, error.strerror)

    try:
        stored = None if discard_stored else StoredWalks.load(path)
    except UserError as error:
        _log.warning("%s; self-calibration starts again", error)
        stored = None
    return SelfCalibration(stored.walks if stored and stored.rotate == rotate else (), save_walks)
