"""Export incidents as CSV, and one incident's evidence as MP4 and ZIP."""

import csv
import io
import json
import zipfile
from collections.abc import Iterable
from fractions import Fraction

import av
import cv2
import numpy as np

from edge_agent.analytics.masks import apply_privacy_masks
from edge_agent.analytics.settings import SceneSettings
from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.incidents.recorder import IncidentRecorder
from edge_agent.outputs.status import Json

_COLUMNS = (
    *("id", "start", "end", "device", "camera", "zone", "area", "type", "name", "measure"),
    *("threshold", "curve_measure", "peak", "peak_time", "message"),
)
_ACKNOWLEDGEMENT_KEYS = ("time", "by", "via", "note")
_MILLISECOND = Fraction(1, 1000)


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV, in which a spreadsheet evaluates no text as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith((*"=+-@",)) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue().encode("utf-8-sig")


def encode_incident_table(incidents: Iterable[Json]) -> bytes:
    """Return a CSV file with a row for each of `incidents`."""
    header = [*_COLUMNS, *(f"acknowledgement_{key}" for key in _ACKNOWLEDGEMENT_KEYS)]
    rows = (
        [*map(i.get, _COLUMNS), *map((i["acknowledgement"] or {}).get, _ACKNOWLEDGEMENT_KEYS)]
        for i in incidents
    )
    return encode_csv([header, *rows])


def encode_video(recorder: IncidentRecorder, incident: Json, scene: SceneSettings | None) -> bytes:
    """Return the incident's video as H.264 in MP4, or no bytes if it has none.

    `scene` holds the camera's current settings, whose privacy masks also apply to older frames.
    """
    times_ms = [] if scene and scene.heat_only else recorder.list_frame_times(incident, "video")
    if not times_ms:
        return b""
    output = io.BytesIO()
    with av.open(output, "w", "mp4") as container:
        stream = container.add_stream("h264", options={"preset": "superfast", "crf": "23"})
        encoder = stream.codec_context
        encoder.time_base, encoder.thread_count = _MILLISECOND, 1
        for time_ms in times_ms:
            if not (stored := recorder.store.find_frame("video", incident["camera"], time_ms)):
                continue
            jpeg, rotate = stored
            image = np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR))
            if scene:
                turn_count = (rotate - getattr(scene, "rotate", 0)) // 90
                image = apply_privacy_masks(np.rot90(image, turn_count).copy(), scene)
            if not encoder.is_open:
                encoder.height, encoder.width = (side + side % 2 for side in image.shape[:2])
            frame = av.VideoFrame.from_ndarray(image, format="bgr24")
            frame.pts, frame.time_base = time_ms - times_ms[0], _MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return output.getvalue()


def encode_archive(
    recorder: IncidentRecorder, incident: Json, scene: SceneSettings | None
) -> bytes:
    """Return a ZIP file of the incident, its curve, its heat maps and its video."""
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("incident.json", json.dumps(incident, indent=2))
        rows = [(format_iso_time(t), value) for t, value in recorder.store.list_points(incident)]
        archive.writestr("curve.csv", encode_csv([("time", incident["curve_measure"]), *rows]))
        for time_ms in recorder.list_frame_times(incident, "heat"):
            if stored := recorder.store.find_frame("heat", incident["camera"], time_ms):
                name = format_iso_time(time_ms / 1e3).replace(":", "")
                archive.writestr(f"heat/{name}.jpg", stored[0])
        if video := encode_video(recorder, incident, scene):
            archive.writestr("video.mp4", video)
    return output.getvalue()
