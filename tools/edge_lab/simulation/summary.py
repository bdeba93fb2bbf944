"""A sweep's results as `summary.json` stores them, and the algorithm that they recommend."""

from dataclasses import dataclass
from pathlib import Path

from edge_agent.common.schema import StrictModel
from edge_agent.common.versions import Version1

SUMMARY = "summary.json"
PUBLISHED = Path(__file__).with_name(SUMMARY)
"""Those of docs/research.md."""
BASELINES = ("local", "central")


class AlgorithmSummary(StrictModel):
    """One algorithm in one setting, over the seeds."""

    mean: float
    deviation: float
    personal: float | None
    bytes_each_way: int
    seconds: float


class SettingSummary(StrictModel):
    setting: str
    skew: str
    measure: str
    before: float
    cells: dict[str, AlgorithmSummary]

    def get_signed_mean(self, algorithm: str) -> float:
        """Return the mean, signed so that less is better."""
        return self.cells[algorithm].mean * (1 if self.measure == "mae" else -1)

    def list_leaders(self) -> list[str]:
        """Return the best algorithm, then those that the seeds cannot tell from it."""
        ranked = sorted(
            (name for name in self.cells if name not in BASELINES), key=self.get_signed_mean
        )
        return [
            name
            for name in ranked
            if self.get_signed_mean(name) - self.get_signed_mean(ranked[0])
            <= self.cells[name].deviation + self.cells[ranked[0]].deviation
        ]

    def format_cell(self, algorithm: str) -> str:
        cell = self.cells.get(algorithm)
        return (
            f"{self.format_value(cell.mean)} ± {self.format_value(cell.deviation)}" if cell else "-"
        )

    def format_value(self, value: float) -> str:
        return f"{value:.{2 if self.measure == 'mae' else 3}f}"


class Summary(StrictModel):
    format_version: Version1 = 1
    rows: list[SettingSummary]

    def build_table(self) -> tuple[list[str], list[list[str]]]:
        names = list(dict.fromkeys(name for row in self.rows for name in row.cells))
        lines = [
            [
                f"{row.setting} ({row.measure.upper()})",
                row.format_value(row.before),
                *map(row.format_cell, names),
            ]
            for row in self.rows
        ]
        return ["Setting", "Before", *names], lines


_SKEWS = {
    "free": ("quantity", "embedding"),
    "several": ("scene",),
    "one": ("time", "feature", "iid"),
}
SCENES = {"several": "Several fixed cameras", "one": "One fixed camera", "free": "Free scenes"}


@dataclass(frozen=True)
class Recommendation:
    scenes: str
    paper: str
    """The leaf of the decision tree of Pang, Ni and Zhong."""
    evidence: list[SettingSummary]
    choice: str | None
    """The algorithm that leads in most of the evidence. Ties go to the one that sends least."""


def recommend_algorithm(scenes: str, summary: Summary) -> Recommendation:
    """Return the choice that `summary` supports for `scenes`, a key of `SCENES`."""
    paper = "fednova" if scenes != "free" else "scaffold; if traffic matters, fedavg or fedprox"
    rows = [
        row
        for row in summary.rows
        if row.skew.removesuffix("+feature") in _SKEWS[scenes]
        and len(row.cells.keys() - set(BASELINES)) > 1
    ]
    leads: dict[str, list[int]] = {}
    for row in rows:
        for name in sorted(row.list_leaders()):
            leads.setdefault(name, []).append(row.cells[name].bytes_each_way)
    choice = min(leads, key=lambda name: (-len(leads[name]), sum(leads[name]), name), default=None)
    return Recommendation(SCENES[scenes], paper, rows, choice)
