"""A camera pipeline on a simulated clock, and ways to degrade or compress its images."""

from fractions import Fraction
from itertools import chain

import av
import cv2
import numpy as np

from edge_agent.analytics.camera import CameraPipeline
from edge_agent.analytics.frame_rate import FrameSupply
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.viewpoint import ViewpointMonitor
from edge_agent.capture.frame import Frame

_NOISE = np.random.default_rng(0).standard_normal((2000, 2000), np.float32)


class CameraHarness:
    """A camera on a clock that the test moves. Its source offers only the frames that it gets."""

    def __init__(self, model, *, check_viewpoint=False, visibility_file=None, **scene):
        self.now_s, self.events, self.predict = 0.0, [], model.predict
        self.captured_count, self.raw_count = 0, None
        self.camera = CameraPipeline(
            "main",
            SceneSettings.model_validate(scene),
            self.events.append,
            ViewpointMonitor(None, lambda _: None) if check_viewpoint else None,
            visibility_file=visibility_file,
            clock=lambda: self.now_s,
        )

    def process_images(self, images, step_s=1.0):
        """Return the kind of fault after the last image."""
        for image in images:
            self.now_s += step_s
            self.captured_count += 1
            supply = FrameSupply(self.captured_count)
            frame = self.camera.prepare_frame(Frame(image, self.now_s), supply)
            prediction = self.predict(frame.image, frame.head) if frame.needs_inference else None
            self.raw_count = prediction.count if prediction else self.raw_count
            self.camera.complete_frame(frame, prediction, self.predict)
        self.result, fault = self.camera.state.result, self.camera.state.fault
        return fault and fault.kind


def add_noise(image, seed, sigma=3):
    top, left = np.random.default_rng(seed).integers(0, 900, 2)
    noise = sigma * _NOISE[top : top + image.shape[0], left : left + image.shape[1]]
    return cv2.add(image, cv2.merge([noise] * 3), dtype=cv2.CV_8U)


def draw_timestamp(image, text, y=40):
    return cv2.putText(image.copy(), str(text), (10, y), 0, 1, (255, 255, 255), 2)


def _pixelate_image(image, strength):
    scale = 1 / (1 + 15 * strength)
    small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.resize(small, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def _compress_image(image, strength):
    quality = round(60 ** (1 - strength))
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1)


DEGRADATIONS = {
    "blur": lambda image, s: cv2.GaussianBlur(image, (0, 0), 10 * s + 0.01),
    "haze": lambda image, s: cv2.convertScaleAbs(image, alpha=1 - 0.95 * s, beta=0.95 * s * 210),
    "darkness": lambda image, s: cv2.convertScaleAbs(image, alpha=0.03**s),
    "glare": lambda image, s: cv2.convertScaleAbs(image, alpha=1 + 3 * s, beta=200 * s),
    "shake": lambda image, s: cv2.blur(image, (1 + round(40 * s), 1)),
    "noise": lambda image, s: add_noise(image, round(1000 * s), 90 * s),
    "pixelation": _pixelate_image,
    "compression": _compress_image,
}
"""Each maps an image and a strength from 0 to 1 to a new image."""


def degrade_left_half(degrade, image, strength):
    half_width = image.shape[1] // 2
    return np.hstack([degrade(image, strength)[:, :half_width], image[:, half_width:]])


def transcode_images(images, fps, options, codec="libx264"):
    """Yield `images` after a round trip through the encoder `codec`."""
    encoder = av.CodecContext.create(codec, "w")
    decoder = av.CodecContext.create({"libx264": "h264", "libx265": "hevc"}[codec], "r")
    encoder.pix_fmt, encoder.time_base, encoder.framerate = "yuv420p", Fraction(1, fps), fps
    encoder.options = {"preset": "veryfast", "g": str(2 * fps)} | options
    encoder.thread_count = 1
    for index, image in enumerate(chain(images, [None])):
        frame = None if image is None else av.VideoFrame.from_ndarray(image, "bgr24")
        if frame:
            frame.pts = index
            if not encoder.is_open:
                encoder.width, encoder.height = frame.width, frame.height
        for packet in encoder.encode(frame):
            yield from (decoded.to_ndarray(format="bgr24") for decoded in decoder.decode(packet))
