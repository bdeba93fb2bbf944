"""The bundled clip with example zones."""

from pathlib import Path
from typing import Any

import tomlkit

from edge_agent.assets import DEMO_CLIP
from edge_agent.common.schema import read_text
from edge_agent.daemon.config import ConfigFile


def create_demo_config(directory: Path, **tables: dict[str, Any]) -> ConfigFile:
    """Return a config in `directory`, which also stores the page's edits and the history."""
    return _write_config(directory, ["demo.toml"], tables)


def create_site_demo_config(directory: Path, **tables: dict[str, Any]) -> ConfigFile:
    """Return the config of `create_demo_config` with two more cameras and an area."""
    return _write_config(directory, ["demo.toml", "demo_site.toml"], tables)


def _write_config(directory: Path, filenames: list[str], tables: dict[str, Any]) -> ConfigFile:
    text = "\n".join(read_text(Path(__file__).with_name(filename)) for filename in filenames)
    path = directory / "config.toml"
    path.write_text(
        text.replace('"DEMO_CLIP"', tomlkit.string(str(DEMO_CLIP)).as_string()), "utf-8"
    )
    return ConfigFile(path, **tables)
