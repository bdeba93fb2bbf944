"""Photometric changes and occlusions that make photographs resemble surveillance frames."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from edge_agent.common.arrays import Floats, Image
from edge_lab.training.targets import Annotations, compute_centres, is_inside

_HEAD_RADIUS_FRACTION = 0.09
"""Of the person's height."""


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Return a number between `low` and `high` whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def jitter_colors(image: Image, rng: Generator, strength: float) -> Image:
    """Vary saturation, white balance, gamma, exposure and haze; `strength` is 0 to 1."""
    saturation = 0.0 if rng.random() < 0.1 else 1 + strength * rng.uniform(-0.7, 0.4)
    mix = saturation * np.eye(3) + (1 - saturation) * np.array([[0.114, 0.587, 0.299]])
    levels = np.linspace(0, 1, 256)[:, None] ** sample_log_uniform(rng, 0.6, 1.7) ** strength
    gain = sample_log_uniform(rng, 0.4, 1.4) ** strength * np.exp(strength * rng.normal(0, 0.08, 3))
    haze = strength * max(rng.uniform(-0.25, 0.25), 0)
    table = np.clip((levels * gain * (1 - haze) + haze) * 255, 0, 255).astype(np.uint8)
    return np.asarray(cv2.LUT(cv2.transform(image, mix), table[:, None]))


def degrade_image(image: Image, rng: Generator) -> Image:
    """Apply some of: lost resolution, blur, sensor noise, sharpening and JPEG blocks."""
    size_wh = image.shape[1::-1]
    out: cv2.typing.MatLike = image
    if rng.random() < 0.6:
        factor = rng.uniform(0.4, 0.9)
        out = cv2.resize(out, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    if rng.random() < 0.4:
        out = cv2.GaussianBlur(out, (5, 5), rng.uniform(0.3, 1.1), sigmaY=rng.uniform(0.3, 1.1))
    if rng.random() < 0.3:
        noise = rng.integers(-127, 128, out.shape, np.int8)
        out = cv2.addWeighted(out, 1, noise, rng.uniform(0.02, 0.12), 0, dtype=cv2.CV_8U)
    if rng.random() < 0.2:
        amount = rng.uniform(0.5, 1.5)
        out = cv2.addWeighted(out, 1 + amount, cv2.GaussianBlur(out, (5, 5), 1.2), -amount, 0)
    if rng.random() < 0.6:
        encoded = cv2.imencode(".jpg", out, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(20, 90))])
        out = np.asarray(cv2.imdecode(encoded[1], cv2.IMREAD_COLOR))
    return np.asarray(cv2.resize(out, size_wh))


def sample_background_patch(background: Image, rng: Generator) -> Image:
    """Return a patch of an image without people, usually shrunk, as distant objects are."""
    size = np.array([sample_log_uniform(rng, 24, 200), sample_log_uniform(rng, 24, 130)])
    full_size = np.array(background.shape[1::-1])
    w, h = np.minimum(size * sample_log_uniform(rng, 0.8, 5), full_size).astype(int)
    x, y = rng.integers(0, full_size - (w, h) + 1)
    patch = background[y : y + h, x : x + w]
    return np.asarray(cv2.resize(patch, size.astype(int).tolist(), interpolation=cv2.INTER_AREA))


def apply_partial_occlusion(image: Image, occluder: Image, rng: Generator) -> Image:
    """Return a copy with fragments of `occluder` in it, like leaves or railings.

    The people behind the fragments keep their labels.
    """
    occluder = occluder[: image.shape[0], : image.shape[1]]
    height, width = occluder.shape[:2]
    noise_shape = [max(int(side / sample_log_uniform(rng, 2, 14)), 2) for side in (height, width)]
    noise = cv2.resize(rng.random(noise_shape, np.float32), (width, height))
    ys, xs = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    opaque = noise > rng.uniform(0.25, 0.5) + 0.6 * (xs**2 + ys**2) ** 2
    y, x = rng.integers(0, np.subtract(image.shape[:2], (height, width)) + 1)
    image = image.copy()
    image[y : y + height, x : x + width][opaque] = occluder[opaque] * rng.uniform(0.3, 1)
    return image


def apply_occlusion(
    image: Image, annotations: Annotations, occluder: Image, rng: Generator
) -> tuple[Image, Annotations]:
    """Return a copy with `occluder` near a head, and the annotations less the heads it hides.

    Without this, print and clutter near a crowd are counted, and a head without a body is not.
    """
    occluder = occluder[: image.shape[0] // 3, : image.shape[1]]
    size = np.array(occluder.shape[1::-1])
    max_corner = np.array(image.shape[1::-1]) - size
    points = annotations.points_xy[is_inside(annotations.points_xy, image.shape[1::-1])]
    corner = rng.random(2) * max_corner
    if len(points):
        below_head = (0, size[1] / 2 + sample_log_uniform(rng, 4, 30))
        offset = below_head if rng.random() < 0.5 else rng.normal(0, 30, 2)
        corner = rng.choice(points) + offset - size / 2
    (x, y), (width, height) = np.clip(corner, 0, max_corner).astype(int), size
    image = image.copy()
    image[y : y + height, x : x + width] = occluder
    heads, teacher_cells = (
        rows[~is_inside(compute_centres(rows) - (x, y), (width, height))]
        for rows in (annotations.heads, annotations.teacher_cells)
    )
    return image, replace(annotations, heads=heads, teacher_cells=teacher_cells)


def lighten_heads(image: Image, annotations: Annotations, rng: Generator) -> Image:
    """Return a copy in which about half of the boxed people have light hair.

    Nearly everybody in the crowd sets has black hair, so a network learns to count dark spots.
    """
    image, points = image.copy(), annotations.points_xy
    for left, top, right, bottom in annotations.boxes if len(points) else ():
        radius = max(_HEAD_RADIUS_FRACTION * (bottom - top), 2)
        distances = np.linalg.norm(points - [(left + right) / 2, top + radius], axis=1)
        if distances.min() < 2 * radius and rng.random() < 0.5:
            _lighten_disc(image, points[distances.argmin()], radius, rng)
        # A second disc on the body keeps the disc itself from identifying a head.
        if rng.random() < 0.5:
            centre = rng.uniform([left, (top + bottom) / 2], [right, bottom]).astype(np.float32)
            _lighten_disc(image, centre, radius, rng)
    return image


def _lighten_disc(image: Image, centre: Floats, radius: float, rng: Generator) -> None:
    """Fade a disc's dark pixels towards the lighter part of their surroundings, in place."""
    (left, top), (right, bottom) = (
        np.clip(centre + side * 2 * radius, 0, image.shape[1::-1]).astype(int) for side in (-1, 1)
    )
    window = image[top:bottom, left:right]
    if not window.size:
        return
    ys, xs = np.ogrid[top:bottom, left:right]
    distance = np.hypot(xs - centre[0], ys - centre[1]) / radius
    strength = rng.uniform(0.5, 0.9) * np.clip(3 - 2 * distance, 0, 1)[..., None]
    tint = rng.random() * np.array([-0.3, -0.1, 0])
    color = max(window.mean() + 0.6 * window.std(), rng.uniform(100, 200)) * (1 + tint)
    window += (strength * np.maximum(np.minimum(color, 255) - window, 0)).astype(np.uint8)
