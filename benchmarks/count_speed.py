"""Wall time and peak memory of `edge-agent count`, from one image to thousands.

Run `python -m benchmarks.count_speed`; it needs ffmpeg. Every input is made from the demo clip.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from edge_agent.assets import DEMO_CLIP


def make(path, size, *options):
    path.parent.mkdir(exist_ok=True)
    source = ["ffmpeg", "-v", "error", "-i", DEMO_CLIP, "-s", size]
    subprocess.run([*source, *map(str, options), path], check=True)
    return path


def measure(name, frames, *arguments, repeats=1, package="edge_agent"):
    runs = []
    for _ in range(repeats):
        started = time.perf_counter()
        line = [sys.executable, "-m", package, *map(str, arguments)]
        _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        runs.append(time.perf_counter() - started)
    seconds = sorted(runs)[len(runs) // 2]
    rate = f", {frames / seconds:.0f} frames/s" if frames > 1 else ""
    print(f"{name}: {seconds:.2f} s, {usage.ru_maxrss / 1000:.0f} MB{rate}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stills = make(folder / "stills/%d.jpg", "1024x768", "-q:v", 3, "-frames:v", 200).parent
        large = make(folder / "4k.jpg", "3840x2160", "-q:v", 3, "-frames:v", 1)
        video = make(folder / "1080p.mp4", "1920x1080", "-preset", "veryfast")
        measure("--help", 1, "--help", repeats=5)
        measure("one 1024x768 JPEG", 1, "count", stills / "1.jpg", "--json", repeats=5)
        measure("one 4K JPEG", 1, "count", large, "--json", repeats=5)
        measure("200 JPEGs", 200, "count", stills, "--json")
        measure("10,000 JPEGs", 10_000, "count", *[stills] * 50, "--json")
        for frames in (480, 4800):
            loops = ["-stream_loop", str(frames // 240 - 1), "-i", video, "-c", "copy"]
            subprocess.run(["ffmpeg", "-v", "error", *loops, folder / f"{frames}.mp4"], check=True)
            measure(f"1080p H.264, {frames} frames", frames, "count", folder / f"{frames}.mp4")
