"""The public parameters of one round, from which each camera derives its own noise."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated

from pydantic import Field, model_validator

from edge_agent.common.schema import StrictModel, parse_settings
from edge_agent.engines.bundle import HEAD, Bundle
from edge_agent.engines.head_space import HeadSpace
from edge_agent.errors import UserError
from edge_agent.federation.algorithms.base import AlgorithmConfig
from edge_agent.federation.codec import GradientCodec
from edge_agent.federation.protocol import ProtocolError, parse_message, pb

MAX_MODEL_SIZE = 1 << 21
MAX_LAYERS = 256
MAX_ROUNDS = 1000
MIN_RHO = 1e-7
"""Below the smallest `PrivacyBudget`. It bounds how often one window can be made to compute."""
COUNT_SCALE = 64
"""What a window adds to a count round. More than 1, so that whole sigmas waste no budget."""
COUNT_RHO_FRACTION = 0.06
"""The part of a window's budget that pays for being counted."""


@dataclass(frozen=True)
class ModelSpec:
    """The layout of a weight vector. Only cameras with equal specs train together."""

    trunk: str
    """The hash of the frozen network that makes the features."""
    layers: tuple[tuple[str, int], ...]
    """Each layer's name and size, in the vector's order."""

    @property
    def size(self) -> int:
        return sum(size for _, size in self.layers)

    def to_wire(self) -> pb.ModelSpec:
        layers = [pb.Layer(name=n, size=s) for n, s in self.layers]
        return pb.ModelSpec(trunk=self.trunk, layers=layers)

    @classmethod
    def from_wire(cls, message: pb.ModelSpec) -> "ModelSpec":
        shape = cls(message.trunk, tuple((layer.name, layer.size) for layer in message.layers))
        names = [shape.trunk, *(name for name, _ in shape.layers)]
        if not (
            0 < len(shape.layers) <= MAX_LAYERS
            and all(size for _, size in shape.layers)
            and shape.size <= MAX_MODEL_SIZE
            and all(0 < len(name) <= 128 and name.isprintable() for name in names)
        ):
            raise ProtocolError(
                f"a model has up to {MAX_LAYERS} named layers, {MAX_MODEL_SIZE} numbers"
            )
        return shape


class LocalStepConfig(AlgorithmConfig):
    learning_rate: float = Field(gt=0)
    mean_window_count: float = Field(ge=1)
    """The count round's noised count over the number of cameras."""


class RoundConfig(StrictModel):
    run: Annotated[bytes, Field(min_length=16, max_length=16)]
    round: int = Field(ge=0)
    """0 is the count round, a noised count of new windows. Training rounds start at 1."""
    rounds: int = Field(ge=1, le=MAX_ROUNDS)
    rho: float = Field(ge=MIN_RHO, allow_inf_nan=True)
    """What a window pays for the count round and all rounds together. Infinity means no noise."""
    max_windows: int = Field(ge=1)
    """The sum has room for this many windows. More may spoil it, but cannot weaken privacy."""
    trunk: str
    size: int = Field(ge=1, le=MAX_MODEL_SIZE)
    spans: tuple[int, ...] = Field(min_length=2, max_length=2 * MAX_LAYERS)
    """Start, stop, start, stop... of the layers that train."""
    values: int = Field(ge=1)
    value_bits: int = Field(ge=2, le=16)
    clip: float = Field(ge=0)
    seed: Annotated[bytes, Field(min_length=32, max_length=32)]
    roster_number: int
    recount: bool
    """Whether the count round also counts waiting windows that earlier ones counted."""
    local: LocalStepConfig | None = None
    """Set if cameras take local steps, each with the whole noise."""
    evaluation: bool = False
    """Whether the round measures the count error of two models, at the price of any other."""

    @model_validator(mode="after")
    def _check_layout(self) -> "RoundConfig":
        if len(self.spans) % 2 or any(a > b for a, b in pairwise((0, *self.spans, self.size))):
            raise ValueError(f"spans overlap or exceed size={self.size}")
        if self.values > sum(self.spans[1::2]) - sum(self.spans[::2]):
            raise ValueError(f"values={self.values} exceeds the total length of spans")
        if self.round > self.rounds:
            raise ValueError(f"round={self.round} exceeds rounds={self.rounds}")
        if self.evaluation and (self.local or self.is_count_round):
            raise ValueError("evaluation is set in a count round, or with local steps")
        if self.local:
            self.local.check_privacy_support(private=self.rho < math.inf)
            if self.is_count_round or self.size * (self.local.groups + 2) > MAX_MODEL_SIZE:
                raise ValueError("local steps in a count round, or on too large a model")
        return self

    def to_bytes(self) -> bytes:
        return pb.RoundConfig(**self.model_dump()).SerializeToString()

    @classmethod
    def from_bytes(cls, data: bytes) -> "RoundConfig":
        """Raises `ProtocolError`."""
        message = parse_message(pb.RoundConfig, data)
        values = {name: getattr(message, name) for name in cls.model_fields}
        local = {name: getattr(message.local, name) for name in LocalStepConfig.model_fields}
        values |= {
            "spans": tuple(message.spans),
            "local": local if message.local.ByteSize() else None,
        }
        try:
            return parse_settings(cls, values, "the round config")
        except UserError as error:
            raise ProtocolError(str(error)) from None

    @property
    def is_count_round(self) -> bool:
        return self.round == 0

    @property
    def pass_count(self) -> int:
        """The passes over a camera's windows in this round."""
        return self.local.pass_count if self.local else 1

    @property
    def training_rho(self) -> float:
        return self.rho * (1 - COUNT_RHO_FRACTION)

    @property
    def release_rho(self) -> float:
        """What this one round costs a window."""
        return (
            self.rho * COUNT_RHO_FRACTION
            if self.is_count_round
            else self.training_rho / self.rounds
        )

    @cached_property
    def codec(self) -> GradientCodec:
        spans = tuple(zip(self.spans[::2], self.spans[1::2], strict=True))
        return GradientCodec(self.size, spans, self.values, self.value_bits, self.clip, self.seed)


def build_model_spec(bundle: Bundle, space: HeadSpace) -> ModelSpec:
    """Return the layout of the correction in `space`, identified by the hashes of `bundle`."""
    # The head's file is named too, since it holds the coordinates that the numbers refer to.
    trunk = f"{bundle.trunk_hash}-{bundle.manifest.sha256[HEAD][:16]}"
    return ModelSpec(trunk, (("density", space.size),))
