"""Routes for samples, labels, training, rollback and the fleet status."""

import asyncio
import hashlib
import threading
from collections.abc import Callable, Mapping
from typing import Protocol

import cv2
import numpy as np
from aiohttp import web
from pydantic import Field

from edge_agent.analytics.camera import CameraPipeline
from edge_agent.analytics.masks import apply_privacy_masks
from edge_agent.common.schema import StrictModel, parse_settings
from edge_agent.common.storage import describe_storage_remedy
from edge_agent.errors import UserError
from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.status import Json, StatusProvider
from edge_agent.trainer.camera_store import CameraTrainingStore
from edge_agent.trainer.labeling import MAX_POINTS
from edge_agent.trainer.samples import Label, ModelLabel, Sample
from edge_agent.trainer.scheduler import TrainingScheduler
from edge_agent.web.requests import get_camera, read_json_object

_LEARNING = "/api/cameras/{camera}/learning"
_SAMPLES = "/api/cameras/{camera}/samples"
_SAMPLE = _SAMPLES + "/{name:[0-9a-f-]+}"


class LearningBackend(Protocol):
    schedule: TrainingScheduler

    @property
    def stores(self) -> Mapping[str, CameraTrainingStore]: ...

    @property
    def problem(self) -> str | None: ...

    def save_frame(self, camera: CameraPipeline) -> Sample: ...

    def read_rotation(self, name: str, sample: Sample) -> int: ...


class _TypedCount(StrictModel):
    count: int = Field(ge=0, le=MAX_POINTS, strict=True)


class _RequestContext:
    """One request's camera, sample and body."""

    def __init__(
        self, request: web.Request, camera: CameraPipeline, store: CameraTrainingStore, body: Json
    ) -> None:
        self.camera, self.store, self.body = camera, store, body
        self._name = request.match_info.get("name", "")

    @property
    def sample(self) -> Sample:
        if sample := self.store.samples.find_sample(self._name):
            return sample
        raise web.HTTPNotFound(text="this frame has expired or was erased; choose another")


def build_learning_routes(device: StatusProvider, backend: LearningBackend) -> web.RouteTableDef:
    """Return the routes below `/api/cameras/NAME` that docs/learning.md lists."""
    routes, label_lock = web.RouteTableDef(), threading.Lock()
    Handler = Callable[[_RequestContext], Json | bytes]

    def add_route(method: str, path: str) -> Callable[[Handler], Handler]:
        """Handlers touch the disk and the engine, so they run off the server's thread."""

        def register_handler(handler: Handler) -> Handler:
            async def handle_request(request: web.Request) -> web.StreamResponse:
                camera = get_camera(request, device)
                body = await read_json_object(request) if method in ("PUT", "POST") else {}
                context = _RequestContext(request, camera, backend.stores[camera.id], body)
                try:
                    result = await asyncio.to_thread(handler, context)
                except OSError as error:
                    remedy = describe_storage_remedy(error.errno, "the state directory")
                    error_message = f"the device's storage failed ({error.strerror}); {remedy}"
                    raise web.HTTPInsufficientStorage(text=error_message) from None
                if isinstance(result, bytes):
                    return web.Response(body=result, content_type="image/jpeg")
                return web.json_response(result)

            routes.route(method, path)(handle_request)
            return handler

        return register_handler

    @add_route("GET", _LEARNING)
    def get_summary(context: _RequestContext) -> Json:
        activity = backend.schedule.get_activity(context.camera.id)
        return context.store.build_summary() | {"activity": activity, "problem": backend.problem}

    @add_route("POST", _LEARNING + "/train")
    def request_training(context: _RequestContext) -> Json | bytes:
        backend.schedule.request_training(context.camera.id)
        return get_summary(context)

    @add_route("POST", _LEARNING + "/rollback")
    def roll_back(context: _RequestContext) -> Json | bytes:
        context.store.heads.roll_back(context.store.space, device.clock.now())
        return get_summary(context)

    @add_route("GET", _SAMPLES)
    def list_samples(context: _RequestContext) -> Json:
        store, now_s = context.store.samples, device.clock.now()
        return {
            "samples": [
                _describe_sample(sample)
                | {"expires_in_s": round(store.get_expiry_time_s(sample) - now_s)}
                | {"disagreement": _read_disagreement(sample)}
                for sample in store.list_samples()
            ]
        }

    @add_route("DELETE", _SAMPLES)
    def erase_samples(context: _RequestContext) -> Json:
        return {"erased": context.store.samples.erase_files()}

    @add_route("POST", _SAMPLES)
    def save_frame(context: _RequestContext) -> Json:
        return _describe_sample(backend.save_frame(context.camera))

    @add_route("GET", _SAMPLE + ".jpg")
    def get_image(context: _RequestContext) -> bytes:
        if context.camera.state.scene.heat_only:
            raise web.HTTPForbidden(text="this camera shows no pixels; switch off its heat_only")
        # A mask drawn since the frame was kept hides it too.
        # The masks refer to the current orientation, and the labels to the stored one.
        turn_count = backend.read_rotation(context.camera.id, context.sample) // 90
        image = np.ascontiguousarray(np.rot90(context.sample.load_image(), -turn_count))
        image = apply_privacy_masks(image, context.camera.state.scene)
        image = np.ascontiguousarray(np.rot90(image, turn_count))
        return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes()

    @add_route("GET", _SAMPLE)
    def get_points(context: _RequestContext) -> Json:
        sample = context.sample
        revision, label = _compute_revision(sample), sample.load_label()
        points = label.points if label else context.store.predict_points(sample).tolist()
        return _describe_sample(sample) | {"points": points, "revision": revision}

    @add_route("PUT", _SAMPLE)
    def save_label(context: _RequestContext) -> Json:
        sample, values = context.sample, dict(context.body)
        revision = values.pop("revision", None)
        if "count" in values:
            count = parse_settings(_TypedCount, values, "not saved").count
            values = {"points": context.store.predict_points(sample, count).tolist()}
        label = parse_settings(Label, values | {"by": "operator"}, "not saved")
        with label_lock:
            if revision not in (None, _compute_revision(sample)):
                raise web.HTTPConflict(text="not saved: this frame was changed in another window")
            sample.set_label(label)
            return _describe_sample(sample) | {"revision": _compute_revision(sample)}

    @add_route("DELETE", _SAMPLE)
    def erase_sample(context: _RequestContext) -> Json:
        context.sample.erase_files()
        return {}

    return routes


def _compute_revision(sample: Sample) -> str:
    content = sample.label_file.read_bytes() if sample.corrected else b""
    return hashlib.sha256(content).hexdigest()[:16]


def _read_disagreement(sample: Sample) -> float | None:
    try:
        label = None if sample.corrected else sample.load_label()
    except UserError:  # One damaged label must not hide the list.
        return None
    return label.disagreement if isinstance(label, ModelLabel) else None


def _describe_sample(sample: Sample) -> Json:
    return {
        "name": sample.name,
        "taken": format_iso_time(sample.taken_s),
        "labelled": sample.corrected,
    }


def build_fleet_routes(report: Callable[[], Json]) -> list[web.RouteDef]:
    async def get_fleet_status(request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(report))

    return [web.get("/api/fleet", get_fleet_status)]
