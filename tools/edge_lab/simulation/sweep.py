"""Many runs from one TOML file. Each finished run is a file, so a sweep resumes where it was."""

import hashlib
import json
import logging
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import Field

from edge_agent.common.schema import StrictModel, load_settings, parse_settings
from edge_agent.common.storage import write_atomically
from edge_agent.common.versions import Version1
from edge_agent.engines.bundle import Bundle
from edge_agent.errors import UserError
from edge_lab.simulation.experiment import Experiment
from edge_lab.simulation.runner import ExperimentResult, run_experiment

FORMAT_VERSION = 1
_MAX_RUNS = 100_000


class _SweepFile(StrictModel):
    version: Version1 = 1
    defaults: dict[str, Any] = Field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = Field(min_length=1)


@dataclass(frozen=True)
class SweepJob:
    setting: str
    """The table's name, and the values of its lists other than the algorithm and the seed."""
    experiment: Experiment
    file: Path

    def load_result(self) -> ExperimentResult:
        result: ExperimentResult = json.loads(self.file.read_bytes())
        return result


def read_sweep(path: Path, data: Path, out: Path) -> list[SweepJob]:
    """Return a job for each combination of each table's lists. Raises `UserError`."""
    sweep = load_settings(_SweepFile, path)
    jobs: list[SweepJob] = []
    bundles: dict[Path, object] = {}
    for name, table in sweep.settings.items():
        values = {k: v if isinstance(v, list) else [v] for k, v in (sweep.defaults | table).items()}
        if empty := [key for key, choices in values.items() if not choices]:
            raise UserError(f"{path}: settings.{name}: {empty[0]} is an empty list; give a value")
        named = [k for k, v in values.items() if len(v) > 1 and k not in ("algorithm", "seed")]
        # Algorithms change fastest, so that runs on the same frames follow each other.
        keys = sorted(values, key=lambda key: (key == "algorithm", key == "seed"))
        for choice in product(*(values[key] for key in keys)):
            chosen = dict(zip(keys, choice, strict=True))
            experiment = parse_settings(Experiment, chosen, f"{path}: settings.{name}")
            paths = {"data": data / experiment.data, "bundle": path.parent / experiment.bundle}
            experiment = experiment.model_copy(update={k: v.absolute() for k, v in paths.items()})
            if not experiment.data.exists():
                raise UserError(f"{experiment.data}: no such set; name its directory with --data")
            if experiment.bundle not in bundles:
                bundles[experiment.bundle] = Bundle.open(experiment.bundle).manifest.sha256
            terms = experiment.model_dump_json(exclude={"data", "bundle"})
            key = repr((FORMAT_VERSION, terms, chosen["data"], bundles[experiment.bundle]))
            file = out / "runs" / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
            setting = ", ".join([name, *(f"{k} {chosen[k]}" for k in named)])
            jobs.append(SweepJob(setting, experiment, file))
            if len(jobs) > _MAX_RUNS:
                raise UserError(f"{path}: more than {_MAX_RUNS:,} runs; shorten its lists")
    return jobs


def list_unfinished_jobs(jobs: Sequence[SweepJob]) -> list[SweepJob]:
    """Return the distinct `jobs` that have no result file."""
    return list({job.file: job for job in jobs if not job.file.exists()}.values())


def run_jobs(
    jobs: Sequence[SweepJob], processes: int, ray_address: str | None
) -> Iterator[SweepJob]:
    """Yield each job once its result is stored."""
    if ray_address:
        results = _run_on_ray(jobs, ray_address)
    elif processes > 1:
        results = _run_on_processes(jobs, processes)
    else:
        results = ((job, _run_job(job)) for job in jobs)
    for job, result in results:
        record = {"format_version": FORMAT_VERSION, **result}
        record["experiment"] = json.loads(job.experiment.model_dump_json())
        write_atomically(job.file, json.dumps(record).encode(), 0o644)
        yield job


def _run_job(job: SweepJob) -> ExperimentResult:
    try:
        return run_experiment(job.experiment)
    except UserError as error:
        raise UserError(f"{job.setting}, {job.experiment.algorithm}: {error}") from None


def _run_on_processes(
    jobs: Sequence[SweepJob], processes: int
) -> Iterator[tuple[SweepJob, ExperimentResult]]:
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(_run_job, job): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def prepare_ray_environment(home: Path) -> dict[str, str]:
    """Return the variables that stop Ray's telemetry and probes, with `home` as Ray's HOME."""
    # Without this file Ray queries the clouds' metadata addresses, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Without an invalid URL, Ray reports that its reports are off.
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}


@contextmanager
def _disable_ray_telemetry() -> Iterator[None]:
    original = os.environ.copy()
    with TemporaryDirectory() as directory:
        home = Path(directory)
        for name in (".ray", ".cache"):  # Ray's token, and downloaded weights.
            if (target := Path.home() / name).exists():
                (home / name).symlink_to(target)
        os.environ.update(prepare_ray_environment(home))
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original)


def _run_on_ray(
    jobs: Sequence[SweepJob], address: str
) -> Iterator[tuple[SweepJob, ExperimentResult]]:
    with _disable_ray_telemetry():
        yield from _submit_to_ray(jobs, address)


def _submit_to_ray(
    jobs: Sequence[SweepJob], address: str
) -> Iterator[tuple[SweepJob, ExperimentResult]]:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"{address}: no Ray cluster answers ({error})") from None
    try:
        remote = ray.remote(_run_job)
        pending = {remote.remote(job): job for job in jobs}
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                yield pending.pop(done), ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
    finally:
        ray.shutdown()
