"""Routes for sessions, users, API tokens and the audit log."""

import asyncio
from dataclasses import asdict

from aiohttp import web
from pydantic import Field

from edge_agent.common.schema import StrictModel, parse_settings
from edge_agent.errors import UserError
from edge_agent.outputs.incidents.export import encode_csv
from edge_agent.web.accounts import Principal, Role
from edge_agent.web.audit import MAX_ENTRIES, AuditLog
from edge_agent.web.authentication import Authenticator
from edge_agent.web.middleware import PRINCIPAL
from edge_agent.web.requests import build_download, parse_integer, read_json_object

_MAX_CURSOR = 10**14
_AUDIT_COLUMNS = ("time", "user", "address", "action", "status", "details")


class _Login(StrictModel):
    name: str = ""
    password: str = Field(max_length=1000)
    remember: bool = False


class _PasswordChange(StrictModel):
    password: str = Field(max_length=1000)
    new_password: str = Field(max_length=1000)


class _NewToken(StrictModel):
    name: str
    role: Role


class _NewUser(_NewToken):
    password: str = Field(max_length=1000)


class _AccountChange(StrictModel):
    role: Role | None = None
    password: str | None = Field(default=None, max_length=1000)


async def _parse_body[Body: StrictModel](request: web.Request, model_class: type[Body]) -> Body:
    return parse_settings(model_class, await read_json_object(request), "not accepted")


def build_session_routes(authenticator: Authenticator) -> web.RouteTableDef:
    routes, accounts = web.RouteTableDef(), authenticator.accounts

    async def start_session(
        request: web.Request, principal: Principal, *, is_persistent: bool
    ) -> web.Response:
        session_id = await asyncio.to_thread(
            accounts.create_session, principal, is_persistent=is_persistent
        )
        headers = authenticator.build_cookie_header(request, session_id)
        return web.json_response(asdict(principal), headers=headers)

    @routes.get("/api/session")
    async def get_session(request: web.Request) -> web.Response:
        session_id = authenticator.get_session_id(request)
        has_session = bool(accounts.find_session(session_id))
        return web.json_response(
            asdict(request[PRINCIPAL]) | {"has_session": has_session},
            headers=authenticator.build_cookie_header(request, session_id) if has_session else {},
        )

    @routes.post("/api/session")
    async def log_in(request: web.Request) -> web.Response:
        body = await _parse_body(request, _Login)
        if not (principal := await authenticator.verify_login(request, body.name, body.password)):
            raise web.HTTPUnauthorized(text="the name or the password is wrong")
        request[PRINCIPAL] = principal
        return await start_session(request, principal, is_persistent=body.remember)

    @routes.delete("/api/session")
    async def log_out(request: web.Request) -> web.Response:
        await asyncio.to_thread(accounts.delete_session, authenticator.get_session_id(request))
        return web.json_response({}, headers=authenticator.build_cookie_header(request, ""))

    @routes.put("/api/session/password")
    async def change_password(request: web.Request) -> web.Response:
        body, principal = await _parse_body(request, _PasswordChange), request[PRINCIPAL]
        if principal.kind != "user":
            raise UserError("this login is not a user's; change web.password in the config")
        if await authenticator.verify_login(request, principal.name, body.password) != principal:
            raise UserError("the current password is wrong")
        is_persistent = accounts.is_persistent_session(authenticator.get_session_id(request))
        await asyncio.to_thread(accounts.update_account, principal.name, None, body.new_password)
        return await start_session(request, principal, is_persistent=is_persistent)

    return routes


def build_user_routes(authenticator: Authenticator, audit_log: AuditLog) -> web.RouteTableDef:
    routes, accounts = web.RouteTableDef(), authenticator.accounts

    @routes.get("/api/users")
    async def list_users(request: web.Request) -> web.Response:
        return web.json_response({"users": [asdict(a) for a in accounts.list_accounts()]})

    @routes.post("/api/users")
    async def add_user(request: web.Request) -> web.Response:
        body = await _parse_body(request, _NewUser)
        await asyncio.to_thread(accounts.add_user, body.name, body.role, body.password)
        return web.json_response({}, status=201)

    @routes.post("/api/tokens")
    async def add_token(request: web.Request) -> web.Response:
        body = await _parse_body(request, _NewToken)
        token = await asyncio.to_thread(accounts.add_token, body.name, body.role)
        return web.json_response({"token": token}, status=201)

    @routes.patch("/api/users/{name}")
    async def update_account(request: web.Request) -> web.Response:
        body, name = await _parse_body(request, _AccountChange), request.match_info["name"]
        await asyncio.to_thread(accounts.update_account, name, body.role, body.password)
        return web.json_response({})

    @routes.delete("/api/users/{name}")
    async def remove_account(request: web.Request) -> web.Response:
        await asyncio.to_thread(accounts.remove_account, request.match_info["name"])
        return web.json_response({})

    @routes.get("/api/audit")
    async def list_audit_entries(request: web.Request) -> web.Response:
        limit = parse_integer(request, "limit", 100, 1, 1000)
        before = parse_integer(request, "before", _MAX_CURSOR, 0, _MAX_CURSOR)
        entries = await asyncio.to_thread(audit_log.list_entries, before, limit + 1)
        next_before = entries[-2]["id"] if len(entries) > limit else None
        return web.json_response({"entries": entries[:limit], "next_before": next_before})

    @routes.get("/api/audit.csv")
    async def export_audit_log(request: web.Request) -> web.Response:
        def encode_entries() -> bytes:
            entries = audit_log.list_entries(_MAX_CURSOR, 2 * MAX_ENTRIES)
            return encode_csv([_AUDIT_COLUMNS, *(map(e.get, _AUDIT_COLUMNS) for e in entries)])

        body = await asyncio.to_thread(encode_entries)
        return build_download(body, "text/csv; charset=utf-8", "audit.csv")

    return routes
