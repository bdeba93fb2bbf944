"""A model bundle: a directory of ONNX graphs and safetensors, with a manifest of checksums."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PositiveInt

from edge_agent.common.schema import StrictModel, load_json
from edge_agent.common.versions import Version1
from edge_agent.engines.engine import Graphs, Target
from edge_agent.engines.head import Head
from edge_agent.errors import UserError

SHIPPED_BUNDLE = (Path(__file__).parents[1] / "models").resolve()
SHIPPED_BUNDLES = {"fast": SHIPPED_BUNDLE, "large": SHIPPED_BUNDLE / "large"}
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
"""The whole network, as the lab trains it."""
HEAD = "head.safetensors"
"""The linear head, and the statistics and references that a camera needs to refit it."""


def resolve_bundle(name: object) -> Any:
    """Return the directory of the shipped bundle called `name`. Other values pass unchanged."""
    return SHIPPED_BUNDLES.get(name, name) if isinstance(name, str) else name


BundlePath = Annotated[Path, BeforeValidator(resolve_bundle)]


class Manifest(StrictModel):
    format_version: Version1
    network: str
    multiple: PositiveInt
    """The graphs take only sizes that divide by this."""
    link: Literal["softplus", "relu"]
    """What turns the head's first output into people."""
    sha256: dict[str, str] = Field(min_length=2)
    """Each file of the bundle, and its checksum."""


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest

    @classmethod
    def open(cls, directory: Path = SHIPPED_BUNDLE) -> "Bundle":
        """Check a bundle's files against its manifest. Raises `UserError`."""
        manifest = load_json(Manifest, directory / MANIFEST)
        present = {file.name: file for file in directory.iterdir() if file.is_file()}
        for name in sorted({*manifest.sha256, HEAD, "float.onnx"}):
            if name not in present or compute_checksum(present[name]) != manifest.sha256.get(name):
                raise UserError(f"{directory / name}: missing or altered; copy the bundle again")
        return cls(directory, manifest)

    @property
    def graphs(self) -> Graphs:
        files = {target: f"{target}.onnx" for target in get_args(Target)}
        return {
            t: self.directory / name for t, name in files.items() if name in self.manifest.sha256
        }

    @property
    def trunk_hash(self) -> str:
        """Names the features. Cached features and refitted heads belong to one trunk."""
        return self.manifest.sha256["float.onnx"]

    def read_arrays(self) -> dict[str, NDArray[Any]]:
        """Return every array of the head file, by name."""
        return safetensors.numpy.load_file(self.directory / HEAD)

    def read_head(self) -> Head:
        """Return the last layer as it was exported."""
        arrays = self.read_arrays()
        return Head(arrays["weight"], arrays["bias"], self.manifest.link)
