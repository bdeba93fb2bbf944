"""The gRPC service of `fleet_v1.proto`."""

import asyncio
import json
import logging
import secrets
from collections.abc import Callable
from typing import Any

from edge_agent.federation.channel import HANDSHAKE_TIMEOUT_S, KEEPALIVE_S, TRANSPORT_OPTIONS, grpc
from edge_agent.federation.identity import MAX_DEVICES, verify_signature
from edge_agent.federation.protocol import SERVICE, ProtocolError, parse_message, pb
from edge_aggregator.registry import DeviceRegistry
from edge_aggregator.scheduler import RoundScheduler
from edge_aggregator.sessions import DeviceSession

logger = logging.getLogger(__name__)


class FleetService:
    """Messages arrive as bytes, so that a malformed one is refused like any other."""

    def __init__(
        self, registry: DeviceRegistry, scheduler: RoundScheduler, get_status: Callable[[], Any]
    ) -> None:
        self._registry, self._scheduler = registry, scheduler
        self._metrics, self._get_status = registry.metrics, get_status

    def create_server(self) -> Any:
        methods = {"Connect": self._handle_connect, "Manage": self._handle_manage}
        handlers = {
            name: grpc.stream_stream_rpc_method_handler(self._wrap_rpc_handler(method))
            for name, method in methods.items()
        }
        options = [
            *TRANSPORT_OPTIONS,
            ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_S * 500),
            ("grpc.max_concurrent_streams", 1),
            ("grpc.max_connection_idle_ms", HANDSHAKE_TIMEOUT_S * 1000),
            # gRPC would otherwise share the port with a second aggregator, silently.
            ("grpc.so_reuseport", 0),
            # A whole fleet may dial at once.
            ("grpc.server.max_pending_requests", MAX_DEVICES),
            ("grpc.server.max_pending_requests_hard_limit", MAX_DEVICES),
        ]
        return grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)],
            options=options,
            maximum_concurrent_rpcs=MAX_DEVICES,
        )

    def _wrap_rpc_handler(self, method: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
        async def handle_call(requests: Any, context: Any) -> None:
            try:
                await method(context)
            except ProtocolError as error:
                logger.warning("Refused %s: %s", context.peer(), error)
                self._metrics.refusals.inc()
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
            except (TimeoutError, EOFError, grpc.aio.BaseError):
                pass  # The peer left, or never spoke.

        return handle_call

    async def _read_message(self, context: Any, timeout_s: float | None = None) -> bytes:
        data = await asyncio.wait_for(context.read(), timeout_s)
        if data is grpc.aio.EOF:
            raise EOFError
        return bytes(data)

    async def _handle_connect(self, context: Any) -> None:
        nonce = secrets.token_bytes(32)
        await context.write(pb.ToCamera(challenge=pb.Challenge(nonce=nonce)).SerializeToString())
        data = await self._read_message(context, HANDSHAKE_TIMEOUT_S)
        handshake = parse_message(pb.FromCamera, data)
        session = await self._registry.authenticate_device(handshake.hello, nonce)
        welcome = pb.ToCamera(welcome=pb.Empty()).SerializeToString()
        if not session:
            await context.write(welcome)
            return
        session.send(self._scheduler.build_model_message(session.shape))
        self._registry.sessions.add_session(session)
        tasks: list[asyncio.Future[Any]] = [
            asyncio.create_task(self._receive_loop(context, session)),
            asyncio.create_task(self._send_loop(context, session, welcome)),
        ]
        try:
            done, _ = await asyncio.wait([*tasks, session.closed], return_when="FIRST_COMPLETED")
            for task in done:
                if rejection_reason := task.result():
                    raise ProtocolError(rejection_reason)
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            self._registry.close_session(session)

    async def _receive_loop(self, context: Any, session: DeviceSession) -> None:
        received = self._metrics.bytes.labels("received")
        while True:
            data = await self._read_message(context)
            received.inc(len(data))
            self._registry.sessions.handle_reply(session, parse_message(pb.FromCamera, data))

    async def _send_loop(self, context: Any, session: DeviceSession, data: bytes) -> None:
        sent = self._metrics.bytes.labels("sent")
        while True:
            await context.write(data)
            sent.inc(len(data))
            data = (await session.outbox.get()).SerializeToString()

    async def _handle_manage(self, context: Any) -> None:
        nonce = secrets.token_bytes(32)
        await context.write(pb.ToOwner(challenge=pb.Challenge(nonce=nonce)).SerializeToString())
        signed = parse_message(pb.Signed, await self._read_message(context, HANDSHAKE_TIMEOUT_S))
        verify_signature(self._registry.owner_key, signed.signature, "command", signed.body)
        command = parse_message(pb.Command, signed.body)
        if command.nonce != nonce:
            raise ProtocolError("a replayed command")
        await context.write(
            pb.ToOwner(result=self._execute_command(command, signed)).SerializeToString()
        )

    def _execute_command(self, command: pb.Command, signed: pb.Signed) -> str:
        match command.WhichOneof("kind"):
            case "roster":
                self._registry.publish_roster(command.roster)
                return f"The aggregator has roster {self._registry.roster.number}."
            case "status":
                return json.dumps(self._get_status())
            case "start":
                return self._scheduler.start_now()
            case "rollback":
                rollback = command.rollback
                version = rollback.version if rollback.HasField("version") else None
                return self._scheduler.roll_back(rollback.trunk, version, signed)
        raise ProtocolError("the aggregator does not know this command; upgrade it")
