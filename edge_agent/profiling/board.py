"""What the machine is, and how hot and how busy it is."""

import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from edge_agent.profiling.sysfs import ROOT, read_number, read_text_value

_JETPACKS = {"32": "4", "34": "5", "35": "5", "36": "6", "38": "7", "39": "7"}
"""The major version of Jetson Linux (L4T), and JetPack's."""
_CLOCK_LIMITER = re.compile("cpu|gpu|devfreq|balanced|throttle|processor|powerclamp", re.I)
_THROTTLE_COUNTERS = (
    "sys/class/hwmon/hwmon*/oc?_event_cnt",  # An Orin's over-current events.
    "sys/devices/system/cpu/cpu0/thermal_throttle/*_throttle_count",
)


@dataclass(frozen=True)
class HardwareInfo:
    model: str
    l4t: str | None
    jetpack: str | None
    power_mode: str | None


def read_hardware_info(root: Path = ROOT) -> HardwareInfo:
    """Return the board's model and software releases, from the file system at `root`."""
    cpu = _search_pattern(r"model name\s*: (.+)", read_text_value(root / "proc/cpuinfo"))
    model = read_text_value(root / "proc/device-tree/model") or cpu or platform.machine()
    release = read_text_value(root / "etc/nv_tegra_release")
    major, revision = (
        _search_pattern(r"# R(\d+)", release),
        _search_pattern(r"REVISION: ([\d.]+)", release),
    )
    if not major:
        return HardwareInfo(model, None, None, None)
    # Only the optional meta-package knows JetPack's minor version.
    package = _run_command("dpkg-query", "--show", "--showformat=${Version}", "nvidia-jetpack")
    jetpack = _search_pattern(r"^[\d.]+", package) or _JETPACKS.get(major)
    mode = _search_pattern(r"NV Power Mode: *(.+)", _run_command("nvpmodel", "-q"))
    return HardwareInfo(model, f"{major}.{revision}", jetpack, mode)


def _search_pattern(pattern: str, text: str | None) -> str | None:
    match = re.search(pattern, text or "")
    return match[match.lastindex or 0] if match else None


def _run_command(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None


class BoardSensors:
    """Each reading is None when the machine has no sensor for it."""

    def __init__(self, root: Path = ROOT) -> None:
        thermal = root / "sys/class/thermal"
        # A Nano's PMIC zone is a constant.
        self._zones = [
            zone / "temp"
            for zone in thermal.glob("thermal_zone*")
            if "PMIC" not in (read_text_value(zone / "type") or "")
        ]
        # Fans are cooling devices too, and cost no speed.
        self._limiters = [
            device / "cur_state"
            for device in thermal.glob("cooling_device*")
            if _CLOCK_LIMITER.search(read_text_value(device / "type") or "")
        ]
        self._counters = {
            file: read_number(file) for pattern in _THROTTLE_COUNTERS for file in root.glob(pattern)
        }
        self._loads = [root / f"sys/devices/{prefix}gpu.0/load" for prefix in ("", "platform/")]

    def read_temperature_c(self) -> float | None:
        """The hottest zone. A zone that is switched off reads -256."""
        readings = (read_number(zone) for zone in self._zones)
        return max((r / 1000 for r in readings if r is not None and r > -100_000), default=None)

    def is_throttled(self) -> bool | None:
        """Whether clocks are held down now, or have been since the last call."""
        before, self._counters = self._counters, {f: read_number(f) for f in self._counters}
        if not (before or self._limiters):
            return None
        return before != self._counters or any((read_number(f) or 0) > 0 for f in self._limiters)

    def read_gpu_percent(self) -> float | None:
        """Return the GPU's load from 0 to 100, or None without a sensor."""
        per_mille = (read_number(file) for file in self._loads)
        return next((load / 10 for load in per_mille if load is not None), None)
