"""Typed, frozen settings from TOML files, with errors that name the key and the fix."""

import difflib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails
from tomlkit.exceptions import TOMLKitError

from edge_agent.errors import UserError


class SettingsError(UserError):
    """`problems` holds the key path and the message of each invalid value."""

    def __init__(self, origin: object, problems: list[tuple[list[str], str]]) -> None:
        self.origin, self.problems = origin, problems
        super().__init__(origin, problems)

    def __str__(self) -> str:
        parts = (f"{'.'.join(keys)}: {text}" if keys else text for keys, text in self.problems)
        return f"{self.origin}: {'; '.join(parts)}"


class StrictModel(BaseModel):
    """A table of settings. Unknown keys are refused, with the nearest known one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                near = difflib.get_close_matches(key, cls.model_fields, 1)
                fix = f"did you mean `{near[0]}`?" if near else f"use {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key `{key}`; {fix}")
        return values


def parse_settings[ModelT: StrictModel](
    kind: type[ModelT], values: Any, origin: object, *, parent_keys: Sequence[str] = ()
) -> ModelT:
    """Validate plain values. Raises `SettingsError` that lists each problem after `origin`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = [
            ([*parent_keys, *map(str, problem["loc"])], _describe_problem(problem))
            for problem in error.errors()
        ]
        raise SettingsError(origin, problems) from None


def _describe_problem(problem: ErrorDetails) -> str:
    if problem["type"] == "too_long":
        return f"the limit is {problem['ctx']['max_length']} entries; remove some"
    return problem["msg"].removeprefix("Value error, ")


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text. Raises `UserError`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_toml(path: Path) -> tomlkit.TOMLDocument:
    """Return a TOML file with its comments. Raises `UserError`."""
    try:
        return tomlkit.parse(read_text(path))
    except TOMLKitError as error:
        raise UserError(f"{path}: not valid TOML: {error}") from None


def load_settings[ModelT: StrictModel](kind: type[ModelT], path: Path) -> ModelT:
    """Return the TOML file `path`, validated as `kind`. Raises `UserError`."""
    return parse_settings(kind, read_toml(path).unwrap(), path)


def load_json[ModelT: StrictModel](kind: type[ModelT], path: Path) -> ModelT:
    """Return a JSON file that this project wrote. Raises `UserError`."""
    try:
        return parse_settings(kind, json.loads(read_text(path)), path)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}: damaged ({error}); restore it from a copy, or delete it"
        ) from None
