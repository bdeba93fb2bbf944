"""A device's privacy spending, as values and as sentences for its operator."""

import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from edge_agent.federation.enrollment import DeviceFiles
from edge_agent.federation.privacy.accountant import compute_person_epsilon, rho_to_epsilon
from edge_agent.federation.privacy.ledger import Ledger, Spending
from edge_agent.federation.settings import PrivacyBudget

_EXAMPLE_WINDOWS = 5


@dataclass(frozen=True)
class PrivacyStatement:
    name: str | None
    """The device's name in its fleet."""
    aggregator: str | None
    epsilon_limit: float | None
    """None stands for infinity, here and below."""
    epsilon_unit: str
    delta: float
    epsilon_spent: float | None
    """By the window that has spent most."""
    windows_trained: int
    windows_counted: int
    windows_retired: int
    uploads: int
    sentences: list[str]


def read_statement(state_dir: Path, budget: PrivacyBudget) -> PrivacyStatement:
    """Summarize the ledger. Raises `UserError` if an enrolled device has no valid ledger."""
    files = DeviceFiles(state_dir)
    enrollment, spent = files.load_enrollment(), Spending(0, 0, 0, 0, 0)
    if enrollment or files.ledger.exists():
        with closing(Ledger(files.ledger, budget.rho)) as ledger:
            spent = ledger.get_spending()
    if enrollment:
        opening = f"This device is {enrollment.name} in the fleet at {enrollment.address}."
    else:
        opening = "This device is in no fleet, and sends nothing for training."
    epsilon = rho_to_epsilon(spent.max_rho, budget.delta)
    return PrivacyStatement(
        name=enrollment.name if enrollment else None,
        aggregator=enrollment.address if enrollment else None,
        epsilon_limit=budget.epsilon if math.isfinite(budget.epsilon) else None,
        epsilon_unit="one minute of one camera",
        delta=budget.delta,
        epsilon_spent=epsilon if math.isfinite(epsilon) else None,
        windows_trained=spent.trained,
        windows_counted=spent.counted,
        windows_retired=spent.retired,
        uploads=spent.releases,
        sentences=[
            opening,
            *(_describe_spending(spent, budget) if enrollment or spent.releases else ()),
        ],
    )


def _format_minutes(count: int) -> str:
    return f"{count:,} labelled minute{' has' if count == 1 else 's have'}"


def _describe_spending(spent: Spending, budget: PrivacyBudget) -> list[str]:
    lines = [
        f"No picture, label or count of people is sent for training. Masked updates sent: "
        f"{spent.releases:,}.",
        f"{_format_minutes(spent.trained)} helped to train the fleet's model.",
    ]
    if spent.counted:
        lines.append(f"{_format_minutes(spent.counted)} been counted, ready for a run.")
    if spent.retired:
        lines.append(
            f"{_format_minutes(spent.retired)} been set aside after a restore or a new enrolment."
        )
    if math.inf in (budget.epsilon, spent.max_rho):
        lines.append("Rounds without noise are or were allowed, so there is no privacy guarantee.")
        return lines
    epsilon = rho_to_epsilon(spent.max_rho, budget.delta)
    lines.append(
        f"Each minute of one camera may spend epsilon {budget.epsilon:g} (delta {budget.delta:g}), "
        f"and is then never used again. The most that any has spent is {epsilon:.2f}."
    )
    if spent.max_rho:
        certainty = 1 / (1 + math.exp(-epsilon)) + budget.delta
        once, often = (
            compute_person_epsilon(spent.max_rho, budget.delta, k) for k in (1, _EXAMPLE_WINDOWS)
        )
        lines += [
            "Someone who saw all that was sent, and had to guess at even odds whether one minute "
            f"was used, would be right at most {math.ceil(100 * certainty)}% of the time.",
            f"A person seen in one of those minutes gets epsilon {once:.1f}, and in "
            f"{_EXAMPLE_WINDOWS} of them {often:.1f}. Higher is weaker.",
        ]
    lines.append("Live counts, alerts and the video on the page are outside this guarantee.")
    return lines
