"""Manage the page's users and API tokens. A running daemon follows at once.

A password is asked for on a terminal, and otherwise read from standard input.
"""

import argparse
import getpass
import json
import sys
from dataclasses import asdict

from edge_agent.cli._state import add_config_option, read_config
from edge_agent.common.options import add_json_option
from edge_agent.errors import UserError

_ACTIONS = {
    "list": "list the users and tokens",
    "add": "add a user",
    "add-token": "add an API token, and print it",
    "set-role": "change the role of a user or a token",
    "set-password": "change a user's password, which ends their sessions",
    "remove": "remove a user or a token",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, description in _ACTIONS.items():
        action = actions.add_parser(name, help=description, description=description)
        add_config_option(action)
        if name == "list":
            add_json_option(action)
        else:
            action.add_argument("name", metavar="NAME")
        if name in ("add", "add-token", "set-role"):
            action.add_argument("--role", choices=("viewer", "operator", "admin"), required=True)


def run(args: argparse.Namespace) -> None:
    from edge_agent.web.accounts import Accounts
    from edge_agent.web.audit import AuditLog
    from edge_agent.web.credentials import load_web_password

    config = read_config(args)
    accounts = Accounts(config.state_dir, load_web_password(config.web, config.state_dir))
    if accounts.problem:
        raise UserError(accounts.problem)
    match args.action:
        case "list":
            for account in accounts.list_accounts():
                line = f"{account.kind:5}  {account.role:8}  {account.name}"
                print(json.dumps(asdict(account)) if args.json else line)
            return
        case "add":
            accounts.add_user(args.name, args.role, _read_password())
        case "add-token":
            print(accounts.add_token(args.name, args.role))
        case "set-role":
            accounts.update_account(args.name, args.role, None)
        case "set-password":
            accounts.update_account(args.name, None, _read_password())
        case "remove":
            accounts.remove_account(args.name)
    details = {key: value for key in ("name", "role") if (value := getattr(args, key, None))}
    AuditLog(config.state_dir).record_entry(
        "(command line)", None, f"edge-agent users {args.action}", 200, details
    )
    print(f"Saved in {config.state_dir}.", file=sys.stderr)


def _read_password() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.readline().removeprefix("\ufeff").rstrip("\r\n")
    password = getpass.getpass("Password: ")
    if password != getpass.getpass("Repeat it: "):
        raise UserError("the two passwords differ; run the command again")
    return password
