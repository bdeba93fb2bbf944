"""Read and change a camera's zones, masks, lines, calibration and alert levels."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Protocol

from aiohttp import web

from edge_agent.analytics.settings import (
    AlertSettings,
    CalibrationSettings,
    LineSettings,
    MaskSettings,
    SceneSettings,
    ZoneSettings,
)
from edge_agent.common.schema import StrictModel, parse_settings
from edge_agent.outputs.status import Json, StatusProvider
from edge_agent.web.requests import get_camera, read_json_object

_CAMERA = "/api/cameras/{camera}"
_SHAPE_MODELS: dict[str, type[StrictModel]] = {
    "zones": ZoneSettings,
    "masks": MaskSettings,
    "lines": LineSettings,
}
_SINGLE_MODELS: dict[str, type[StrictModel]] = {
    "calibration": CalibrationSettings,
    "alerts": AlertSettings,
}


class SceneEditor(Protocol):
    def edit_table(
        self,
        camera: str,
        keys: Sequence[str],
        table: Json | None,
        check_precondition: Callable[[SceneSettings], None] | None,
    ) -> None:
        """Save and apply `table`, or remove it if it is None. Raises `UserError`.

        `check_precondition` receives the saved scene first, and raises to cancel the edit.
        """

    def accept_view(self, camera: str) -> None:
        """Make the current view the calibrated one."""


def build_scene_routes(device: StatusProvider, editor: SceneEditor) -> web.RouteTableDef:
    routes = web.RouteTableDef()

    @routes.get(_CAMERA)
    async def get_scene(request: web.Request) -> web.StreamResponse:
        scene = get_camera(request, device).state.scene
        # The camera's table also holds its source and password, which must not be sent.
        values = scene.model_dump(mode="json", include={*SceneSettings.model_fields, "rotate"})
        height_m = round(scene.floor.camera_height_m, 1) if scene.floor else None
        return web.json_response(
            values | {"fitted_camera_height_m": height_m, "revisions": _compute_revisions(scene)}
        )

    async def change_table(request: web.Request) -> web.StreamResponse:
        camera = get_camera(request, device)
        keys = [request.match_info[key] for key in ("table", "name") if key in request.match_info]
        settings = table = None
        if request.method == "PUT":
            model_class = (_SHAPE_MODELS | _SINGLE_MODELS)[keys[0]]
            values = await read_json_object(request)
            settings = parse_settings(model_class, values, "not saved", parent_keys=keys)
            table = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)

        expected = request.headers.get("If-Match", "*").strip('"')

        def check_revision(scene: SceneSettings) -> None:
            current = _compute_revisions(scene).get("/".join(keys), _compute_revision(None))
            # A repeated request finds its own result, and succeeds again.
            if current not in (expected, _compute_revision(settings)):
                raise web.HTTPPreconditionFailed(
                    text=f"{'.'.join(keys)} has changed since it was read; read it again"
                )

        precondition = None if expected == "*" else check_revision
        await asyncio.to_thread(editor.edit_table, camera.id, keys, table, precondition)
        return await get_scene(request)

    for path in (
        f"{_CAMERA}/{{table:{'|'.join(_SHAPE_MODELS)}}}/{{name}}",
        f"{_CAMERA}/{{table:{'|'.join(_SINGLE_MODELS)}}}",
    ):
        routes.put(path)(change_table)
        routes.delete(path)(change_table)

    @routes.get(_CAMERA + "/floor-estimate")
    async def get_floor_estimate(request: web.Request) -> web.StreamResponse:
        camera = get_camera(request, device)
        progress = camera.calibration_progress
        offer = progress.offer
        return web.json_response(
            {
                "message": progress.message,
                "walks": progress.walk_count,
                "disagreement": progress.describe_disagreement(camera.state.scene.calibration),
                "calibration": offer.calibration.model_dump(mode="json") if offer else None,
                "area_uncertainty": round(2 * offer.area_sigma, 2) if offer else None,
                "grid": offer.list_grid_lines() if offer else [],
            }
        )

    @routes.put(_CAMERA + "/viewpoint")
    async def accept_view(request: web.Request) -> web.StreamResponse:
        await asyncio.to_thread(editor.accept_view, get_camera(request, device).id)
        return await get_scene(request)

    return routes


def _compute_revisions(scene: SceneSettings) -> dict[str, str]:
    """Return the revision of each table, by its path below the camera's."""
    tables = {key: getattr(scene, key) for key in _SINGLE_MODELS} | {
        f"{key}/{name}": shape
        for key in _SHAPE_MODELS
        for name, shape in getattr(scene, key).items()
    }
    return {path: _compute_revision(settings) for path, settings in tables.items()}


def _compute_revision(settings: StrictModel | None) -> str:
    """A hash of the content, so it also follows manual edits and survives a restart."""
    if settings is None:
        return "none"
    # Defaults are not validated, so 5 and 5.0 are both possible.
    values = json.loads(settings.model_dump_json(), parse_int=float)
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
