"""Measure one restream's CPU time, memory and delay, through a real MediaMTX server.

The demo clip's frames and predictions are published at 12 frames a second, each with its number
drawn in. The delay runs from a result's publication to its decoded image at an RTSP viewer.

    python -m benchmarks.restream [--size 960x540] [--duration-s 20]
"""

import argparse
import json
import tempfile
import threading
import time
from itertools import count, islice
from types import SimpleNamespace

import av
import cv2
import numpy as np
import psutil

from edge_agent import CrowdModel
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.state import CameraState, FrameResult
from edge_agent.analytics.zones import WHOLE_VIEW, Occupancy
from edge_agent.assets import DEMO_CLIP
from edge_agent.capture.settings import SourceSettings
from edge_agent.capture.video import read_video
from edge_agent.outputs.restream.publisher import Restreamer
from edge_agent.outputs.restream.settings import RestreamSettings
from edge_agent.outputs.status import StatusProvider
from tests.helpers.agent import LEFT
from tests.helpers.servers import RtspServer
from tests.helpers.waiting import wait_until

SOURCE_FPS, BIT_COUNT, CLIP_FRAME_COUNT, WARM_UP_S = 12, 12, 24, 3


def list_bit_regions(image):
    """Return the slices of the frame number's bits, in the sky at the right of the title."""
    height, width = image.shape[:2]
    edges = np.linspace(0.6 * width, width, BIT_COUNT + 1).astype(int)
    return [np.s_[: height // 20, edges[bit] : edges[bit + 1]] for bit in range(BIT_COUNT)]


def publish_states(camera, clip, publish_times_s, stop):
    scene = SceneSettings(zones={"left": {"points": LEFT}})
    for number in count():
        image, prediction = clip[number % len(clip)]
        image = image.copy()
        for bit, region in enumerate(list_bit_regions(image)):
            image[region] = 255 * (number >> bit & 1)
        zones = dict.fromkeys([WHOLE_VIEW, "left"], Occupancy(prediction.count))
        publish_times_s[number % (1 << BIT_COUNT)] = time.monotonic()
        camera.state = CameraState(scene, FrameResult(image, prediction, zones, 0))
        if stop.wait(1 / SOURCE_FPS):
            return


def get_cpu_times_s(thread, worker):
    (times,) = (t for t in psutil.Process().threads() if t.id == thread.native_id)
    return np.array([times.user_time + times.system_time, sum(worker.cpu_times()[:2])])


def measure_stream(url, thread, publish_times_s, duration_s):
    (worker,) = (c for c in psutil.Process().children() if "restream" in str(c.cmdline()[1:3]))
    options = {"rtsp_transport": "tcp", "analyzeduration": "1", "fpsprobesize": "0"}
    delays_s, start_s, initial_cpu_s = [], time.monotonic() + WARM_UP_S, None
    with av.open(url, options=options, timeout=30) as container:
        for frame in container.decode(video=0):
            if (now_s := time.monotonic()) < start_s:
                initial_cpu_s = get_cpu_times_s(thread, worker)
                continue
            image = frame.to_ndarray(format="gray")
            bits = [np.median(image[region]) > 127 for region in list_bit_regions(image)]
            number = sum(int(bit) << index for index, bit in enumerate(bits))
            delays_s.append(now_s - publish_times_s[number])
            if now_s > start_s + duration_s:
                break
    cpu_percents = 100 * (get_cpu_times_s(thread, worker) - initial_cpu_s) / duration_s
    return {
        "fps": round(len(delays_s) / duration_s, 1),
        "drawing_core_percent": round(cpu_percents[0], 1),
        "encoding_core_percent": round(cpu_percents[1], 1),
        "worker_private_mb": round(worker.memory_full_info().uss / 1e6),
        **{f"delay_p{p}_ms": round(1000 * np.percentile(delays_s, p)) for p in (50, 95)},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="960x540")
    parser.add_argument("--duration-s", type=float, default=20)
    args = parser.parse_args()
    width, height = map(int, args.size.split("x"))
    cv2.setNumThreads(1)
    with CrowdModel.load() as model:
        frames = islice(read_video(DEMO_CLIP), CLIP_FRAME_COUNT)
        images = [cv2.resize(frame.image, (1280, 1280 * height // width)) for frame in frames]
        clip = [(image, model.predict(image)) for image in images]
    camera, publish_times_s, stop = SimpleNamespace(state=None), {}, threading.Event()
    arguments = camera, clip, publish_times_s, stop
    threading.Thread(target=publish_states, args=arguments, daemon=True).start()
    wait_until(lambda: camera.state)
    with tempfile.TemporaryDirectory() as directory, RtspServer(directory) as server:
        server.start()
        settings = RestreamSettings(url=server.url, width=width, height=height)
        device = StatusProvider("box", None, {"main": camera}, {})
        viewer = SourceSettings(**server.login() | {"source": f"{server.url}/box/main"})
        with Restreamer(settings, device) as restreamer:
            stream = restreamer._streams["main"]
            encoder_name = wait_until(lambda: stream.encoder_name)
            url = viewer.build_url()
            results = measure_stream(url, stream.thread, publish_times_s, args.duration_s)
    stop.set()
    print(json.dumps({"encoder": encoder_name, "size": args.size} | results))


if __name__ == "__main__":
    main()
