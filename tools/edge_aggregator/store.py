"""The aggregator's persistent state. Each method is one durable transaction."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from edge_agent.common.database import Database
from edge_agent.federation.protocol import decode_weights, encode_weights
from edge_agent.federation.round_config import ModelSpec
from edge_aggregator.strategy import RunReport, RunState, ServerStrategy, TrainingSettings

_ROUNDS_KEPT = 1000
_RUN_ARRAYS = ("weights", "velocity", "summed")
_SCHEMA = """
CREATE TABLE cameras (
    seat BLOB PRIMARY KEY, identity BLOB, token BLOB, releases INTEGER, trunk TEXT,
    seen REAL, cloned REAL
);
CREATE TABLE tracks (shape TEXT PRIMARY KEY, progress TEXT, arrays BLOB);
CREATE TABLE models (
    shape TEXT, version INTEGER, parent INTEGER, made REAL, windows REAL, evidence REAL,
    weights BLOB, PRIMARY KEY (shape, version)
);
CREATE TABLE rounds (
    id INTEGER PRIMARY KEY, ended REAL, trunk TEXT, round INTEGER, invited INTEGER,
    survivors INTEGER, seconds REAL, outcome TEXT
)
"""
_ADD_REPORTS = "ALTER TABLE models ADD COLUMN report TEXT"


@dataclass
class DeviceRecord:
    device_key: bytes
    identity: bytes
    token: bytes = b""
    releases: int = 0
    trunk: str | None = None
    seen: float | None = None
    cloned: float | None = None
    """When a copy of this identity was last refused."""


@dataclass
class ModelTrainingState:
    """The training state of one model spec."""

    training: ServerStrategy
    version: int = 0
    """The model that cameras are given. 0 is the shipped one."""
    start_time_s: float = 0.0
    """When the last run started, in Unix time."""
    rollback: bytes = b""
    """The owner's latest rollback command, as an encoded `Signed`."""


@dataclass(frozen=True)
class ModelVersion:
    version: int
    parent: int
    made: float
    windows: float
    """The noised count of the run that made it."""
    report: RunReport | None


@dataclass(frozen=True)
class RoundRecord:
    ended: float
    trunk: str
    round: int
    invited: int
    survivors: int
    seconds: float
    outcome: str


def _encode_spec(shape: ModelSpec) -> str:
    return json.dumps(astuple(shape))


class AggregatorStore:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, [_SCHEMA, _ADD_REPORTS], remedy="restore it from a backup")

    def close(self) -> None:
        self._database.close()

    def load_devices(self) -> dict[bytes, DeviceRecord]:
        rows = self._database.fetch_rows("SELECT * FROM cameras")
        return {row[0]: DeviceRecord(*row) for row in rows}

    def save_devices(self, cameras: Iterable[DeviceRecord]) -> None:
        with self._database.open_transaction() as sql:
            sql.executemany("REPLACE INTO cameras VALUES (?,?,?,?,?,?,?)", map(astuple, cameras))

    def load_states(self) -> dict[ModelSpec, ModelTrainingState]:
        states = {}
        for key, progress, blob in self._database.fetch_rows("SELECT * FROM tracks"):
            trunk, layers = json.loads(key)
            shape = ModelSpec(trunk, tuple(map(tuple, layers)))
            fields, arrays = json.loads(progress), safetensors.numpy.load(blob)
            weights = arrays.pop("model")
            training = ServerStrategy(shape, weights, fields["evidence"], fields["censuses"])
            if run := fields["run"]:
                run["name"] = bytes.fromhex(run["name"])
                run["settings"] = TrainingSettings(**run["settings"])
                training.run = RunState(**run | arrays)
            rollback = bytes.fromhex(fields.get("rollback", ""))
            states[shape] = ModelTrainingState(
                training, fields["version"], fields["began"], rollback
            )
        return states

    def save_state(
        self,
        state: ModelTrainingState,
        record: RoundRecord | None = None,
        model_windows: float | None = None,
    ) -> None:
        """Store progress. `model_windows` makes the state's weights a new, current version."""
        training, key = state.training, _encode_spec(state.training.shape)
        with self._database.open_transaction() as sql:
            if model_windows is not None:
                query = "SELECT coalesce(max(version), 0) + 1 FROM models WHERE shape = ?"
                parent, state.version = state.version, sql.execute(query, (key,)).fetchone()[0]
                metadata = time.time(), model_windows, training.evidence
                row = key, state.version, parent, *metadata, encode_weights(training.weights)
                report = training.report and training.report.model_dump_json()
                sql.execute("INSERT INTO models VALUES (?,?,?,?,?,?,?,?)", (*row, report))
            sql.execute("REPLACE INTO tracks VALUES (?,?,?)", (key, *_serialize_state(state)))
            if record:
                query = "INSERT INTO rounds VALUES (NULL,?,?,?,?,?,?,?)"
                newest = sql.execute(query, astuple(record)).lastrowid
                sql.execute("DELETE FROM rounds WHERE id <= ? - ?", (newest, _ROUNDS_KEPT))

    def list_versions(self, shape: ModelSpec) -> Mapping[int, ModelVersion]:
        query = "SELECT version, parent, made, windows, report FROM models WHERE shape = ?"
        rows = self._database.fetch_rows(f"{query} ORDER BY version", _encode_spec(shape))
        return {
            version: ModelVersion(
                version, parent, made, windows, report and RunReport.model_validate_json(report)
            )
            for version, parent, made, windows, report in rows
        }

    def load_model(self, shape: ModelSpec, version: int) -> ServerStrategy:
        """Return a stored version, or version 0, with no run under way."""
        if not version:
            return ServerStrategy.create_untrained(shape)
        query = "SELECT weights, evidence FROM models WHERE shape = ? AND version = ?"
        ((weights, evidence),) = self._database.fetch_rows(query, _encode_spec(shape), version)
        return ServerStrategy(shape, decode_weights(weights, shape.size), evidence)

    def list_rounds(self, count: int) -> list[RoundRecord]:
        """Return the latest rounds, newest first."""
        rows = self._database.fetch_rows("SELECT * FROM rounds ORDER BY id DESC LIMIT ?", count)
        return [RoundRecord(*row[1:]) for row in rows]


def _serialize_state(state: ModelTrainingState) -> tuple[str, bytes]:
    training = state.training
    arrays, run = {"model": training.weights}, None
    if training.run:
        run = asdict(training.run)
        run |= {"name": training.run.name.hex(), "settings": training.run.settings.model_dump()}
        arrays |= {name: run.pop(name) for name in _RUN_ARRAYS}
    fields: dict[str, Any] = {"version": state.version, "began": state.start_time_s, "run": run}
    fields |= {"evidence": training.evidence, "censuses": training.window_counts}
    fields["rollback"] = state.rollback.hex()
    return json.dumps(fields), safetensors.numpy.save(arrays)
