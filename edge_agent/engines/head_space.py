"""The density head's parameterization, and the reference check on refitted heads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_agent.common.arrays import Floats
from edge_agent.engines.bundle import Bundle
from edge_agent.engines.head import Head
from edge_agent.errors import UserError

MAX_CROWD_DRIFT = 0.10
"""How far the mean count of the crowds may move from the shipped head's."""
_MAX_SINGLE_DRIFT = 0.35
_MAX_FALSE_POSITIVES = 3.0
"""How many more people than the shipped head a head may see in the mean empty scene."""


@dataclass(frozen=True, eq=False)
class References:
    """A weighted sample of each reference image's cells, which estimates its count."""

    features: Floats
    """(images, cells, features)."""
    weights: Floats
    """(images, cells): how many of the image's cells each one stands for."""
    crowded: NDArray[np.bool_]
    """(images,): True for a crowd, False for an image without people."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "References":
        """Restore the references from the result of `to_arrays`."""
        features = arrays["reference_steps"] * arrays["reference_scale"]
        return cls(features, arrays["reference_weights"], arrays["reference_crowded"])

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays for a bundle's head file, with the features quantized to 8 bits."""
        dtype = np.int8 if self.features.min() < 0 else np.uint8
        peaks = np.maximum(np.abs(self.features).max(axis=(0, 1)), 1e-6)
        scale = peaks / np.float32(np.iinfo(dtype).max)
        return {
            "reference_steps": np.round(self.features / scale).astype(dtype),
            "reference_scale": scale,
            "reference_weights": self.weights,
            "reference_crowded": self.crowded,
        }

    def compute_counts(self, head: Head) -> Floats:
        """Return (images,): the count that `head` estimates for each reference image."""
        return np.asarray((head.compute_density(self.features) * self.weights).sum(axis=1))

    def get_rejection_reason(self, head: Head, shipped: Head) -> str | None:
        """Return why a head must not go live, or None if it may."""
        if not (np.isfinite(head.weight).all() and np.isfinite(head.bias).all()):
            return "its weights are not finite"
        new, old = self.compute_counts(head), self.compute_counts(shipped)
        ratios = new[self.crowded] / old[self.crowded]
        worst = ratios[np.abs(ratios - 1).argmax()]
        for ratio, limit in ((ratios.mean(), MAX_CROWD_DRIFT), (worst, _MAX_SINGLE_DRIFT)):
            if not abs(ratio - 1) <= limit:
                return f"it counts {ratio:.0%} of a reference crowd"
        false_positive_count = (new - old)[~self.crowded].mean()
        if not false_positive_count <= _MAX_FALSE_POSITIVES:
            return f"it sees {false_positive_count:.0f} people in empty reference scenes"
        return None


Correction = Floats
"""(size,). Zeros leave the shipped head as it is, and corrections add."""


class HeadSpace:
    """The heads that can be reached from a bundle's own.

    Coordinates are whitened on public images. A correction of length 0.1 moves the logit by
    about 0.1 where there are people, in any direction; those that would change the count of
    the reference crowds are shortened.
    """

    def __init__(self, bundle: Bundle) -> None:
        if not self.is_supported_by(bundle):
            raise UserError(
                f"{bundle.directory}: without references, its model cannot be refitted; "
                "export it with a recipe that has crowds and images without people"
            )
        arrays = bundle.read_arrays()
        self.trunk_hash = bundle.trunk_hash
        self.shipped = bundle.read_head()
        self.references = References.from_arrays(arrays)
        self.basis: NDArray[np.float32] = arrays["basis"]
        """(features + 1, size): maps a correction to changes of the weights and, last, the bias."""

    @staticmethod
    def is_supported_by(bundle: Bundle) -> bool:
        """Return whether `bundle` has the basis that refitting its head needs."""
        return "basis" in bundle.read_arrays()

    @property
    def size(self) -> int:
        return int(self.basis.shape[1])

    def create_zeros(self) -> Correction:
        """Return the correction, (size,), that leaves the bundle's head unchanged."""
        return np.zeros(self.size, np.float32)

    def build_head(self, correction: Correction) -> Head:
        """Return the shipped head with the (size,) `correction` added to its density output."""
        change = self.basis @ correction
        weight, bias = self.shipped.weight.copy(), self.shipped.bias.copy()
        weight[0] += change[:-1]
        bias[0] += change[-1]
        return replace(self.shipped, weight=weight, bias=bias)

    def get_rejection_reason(self, correction: Correction) -> str | None:
        """Return why a correction fails on the bundled references, or None if it passes."""
        return self.references.get_rejection_reason(self.build_head(correction), self.shipped)


# The cost of a change of norm 1, relative to the mean squared log of the crowds' drift.
_DAMPING_FACTORS = np.geomspace(0.5, 1e-3, 16)


def project_onto_reference_constraints(space: HeadSpace, weights: Floats) -> Floats:
    """Project `weights` onto the reference-count constraints with up to 16 Gauss-Newton steps.

    Return `weights` unchanged if they pass the check or no step succeeds. A fleet's labels may
    contain no dense crowd, so nothing else protects such counts from noise. The projection uses
    only public data, and is identical on every camera.
    """
    references = space.references
    features, cell_weights = (
        a[references.crowded] for a in (references.features, references.weights)
    )
    shipped = references.compute_counts(space.shipped)[references.crowded]
    moved = weights
    for damping in _DAMPING_FACTORS:
        if not space.get_rejection_reason(moved):
            return moved
        with np.errstate(all="ignore"):
            density = space.build_head(moved).compute_density(features)
            counts = (density * cell_weights).sum(axis=1)
            # One Gauss-Newton step. The slope of softplus is 1 - exp(-density).
            slopes = -np.expm1(-density) * cell_weights / counts[:, None]
            by_weight = np.einsum("ic,icf->if", slopes, features)
            jacobian = np.column_stack([by_weight, slopes.sum(axis=1)]) @ space.basis
            drift = np.log(counts / shipped) - jacobian @ (moved - weights)
        if not (np.isfinite(drift).all() and np.isfinite(jacobian).all()):
            break
        gram = jacobian @ jacobian.T + damping * len(drift) * np.eye(len(drift))
        moved = (weights - jacobian.T @ np.linalg.solve(gram, drift)).astype(np.float32)
    return weights
