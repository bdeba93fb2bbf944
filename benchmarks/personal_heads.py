"""What a camera gains from its own labels.

Run `python -m benchmarks.personal_heads DATA [PART...]`, where DATA holds mall, beijing_brt and
shanghaitech. `losses` and `self` score validation frames and choose defaults;
`curve`, `cameras`, `pool` and `quiet` score test frames.
`curve` also draws docs/images/personal-curve.png.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from edge_agent import CrowdModel
from edge_agent.capture.images import read_image
from edge_agent.datasets.reader import read_dataset
from edge_agent.engines.head_space import HeadSpace
from edge_agent.trainer.labeling import Example, ModelLabeler
from edge_agent.trainer.personalization import fit_personal_head
from edge_lab.simulation.personalize import PersonalizationTrial, fit_head, score_heads
from edge_lab.simulation.scoring import build_example, compute_head_mae

SEEDS = (0, 1, 2, 3, 41)


def select_images(images, name, camera=None):
    return [image for image in images if image.split == name and camera in (None, image.camera)]


def score_trials(model, training, scored, trials):
    return score_heads(model, [model.head, *(fit_head(model, training, t) for t in trials)], scored)


def list_brt_cameras(data):
    images = read_dataset(data / "beijing_brt")
    for camera in sorted({image.camera for image in select_images(images, "train")}):
        yield camera, [image for image in images if image.camera == camera]


def list_validation_scenes(data):
    """Yield Mall, then each bus platform with its later training frames standing in as new."""
    mall = read_dataset(data / "mall")
    yield select_images(mall, "train"), select_images(mall, "validation")
    for _, images in list_brt_cameras(data):
        frames = sorted(select_images(images, "train"), key=lambda image: image.taken)
        yield frames[: len(frames) // 2], frames[len(frames) // 2 :]


def compare_variants(model, data, variants):
    rows = [
        score_trials(
            model,
            training,
            scored,
            [PersonalizationTrial(min(20, len(training)), **v) for v in variants],
        )
        for training, scored in list_validation_scenes(data)
    ]
    for name, mall, brt in zip(["shipped", *variants], rows[0], np.mean(rows[1:], 0), strict=True):
        print(f"{name}: Mall {mall:.2f}, Beijing-BRT {brt:.2f}")


def compare_losses(model, data):
    names = ("poisson", "noisycc", "bayesian", "l2")
    compare_variants(model, data, [{"loss": name, "click_noise_px": 8} for name in names])


def select_evenly(images, count):
    return [images[index * len(images) // count] for index in range(count)]


def degrade_image(pixels, name):
    """Return `pixels` at half the resolution and brightness, with noise and JPEG artifacts."""
    rng, (height, width) = np.random.default_rng(sum(name.encode())), pixels.shape[:2]
    small = cv2.resize(pixels, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    dark = cv2.resize(small, (width, height)) * 0.5 + rng.normal(0, 4, pixels.shape)
    quality = [cv2.IMWRITE_JPEG_QUALITY, 40]
    jpeg = cv2.imencode(".jpg", dark.clip(0, 255).astype(np.uint8), quality)[1]
    return cv2.imdecode(jpeg, cv2.IMREAD_COLOR)


def compare_model_labels(model, data):
    """Fit a head to the large model's labels, on Mall and on three bus platforms."""
    space, labeler = HeadSpace(model.bundle), ModelLabeler(threads=1)
    mall, *platforms = list_validation_scenes(data)
    scenes = [(*mall, 20), *((*platforms[index], 12) for index in (0, 1, 3))]

    def load_example(image, is_degraded, *, by_model):
        pixels = read_image(image.path)
        pixels = degrade_image(pixels, image.path.name) if is_degraded else pixels
        # A scored example needs only the number of its points.
        points = labeler.predict_points(pixels) if by_model else image.heads_xy
        return Example(str(image.path), model.compute_features(pixels), points)

    for training, scored, frame_count in scenes:
        for is_degraded in (False, True):
            images = select_evenly(training, frame_count)
            examples = [load_example(image, is_degraded, by_model=True) for image in images]
            correction = fit_personal_head(space, examples, space.create_zeros()).correction
            examples = [load_example(image, is_degraded, by_model=False) for image in scored]
            heads = space.shipped, space.build_head(correction)
            before, after = (compute_head_mae(head, examples) for head in heads)
            name = scored[0].camera or "Mall"
            print(f"{name}, {is_degraded=}: {before:.2f} -> {after:.2f}", flush=True)


def compare_pooled_labels(model, data):
    """Treat each two platforms as one device, with five labelled frames of each."""
    space, cameras = HeadSpace(model.bundle), list(list_brt_cameras(data))
    for device in zip(cameras[::2], cameras[1::2], strict=True):
        pool = [i for _, own in device for i in select_evenly(select_images(own, "train"), 5)]
        examples = [build_example(image, model) for image in pool]
        result = fit_personal_head(space, examples, space.create_zeros())
        heads = model.head, space.build_head(result.correction)
        for (camera, images), own in zip(device, (examples[:5], examples[5:]), strict=True):
            before, after = score_heads(model, heads, select_images(images, "test"))
            own_mae = np.mean([abs(result.held_out[e.name] - e.count) for e in own])
            is_accepted = own_mae <= compute_head_mae(model.head, own)
            print(f"{camera}: {before:.2f} -> {after if is_accepted else before:.2f}", flush=True)


def measure_learning_curve(model, data):
    mall, sizes = read_dataset(data / "mall"), [10, 20, 40]
    trials = [PersonalizationTrial(size, seed) for size in sizes for seed in SEEDS]
    shipped, *errors = score_trials(
        model, select_images(mall, "train"), select_images(mall, "test")[::3], trials
    )
    errors = np.vstack([[shipped] * len(SEEDS), np.reshape(errors, (len(sizes), -1))])
    for size, row in zip([0, *sizes], errors, strict=True):
        print(f"{size} frames: {row.mean():.2f} {row}")
    figure = Figure((6, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.plot([0, *sizes], errors.mean(axis=1), "o-")
    axes.fill_between([0, *sizes], errors.min(axis=1), errors.max(axis=1), alpha=0.2)
    axes.set(xlabel="labelled frames", ylabel="MAE on Mall's test frames", ylim=0)
    axes.grid(alpha=0.25)
    figure.savefig(Path(__file__).parents[1] / "docs/images/personal-curve.png")


def compare_cameras(model, data):
    for camera, images in list_brt_cameras(data):
        training = select_images(images, "train")
        trials = [PersonalizationTrial(min(20, len(training)))]
        shipped, *errors = score_trials(model, training, select_images(images, "test"), trials)
        print(f"{camera}: {shipped:.2f} -> {errors}, at worst {max(errors) / shipped - 1:+.0%}")


def measure_quiet_scenes(model, data):
    """Train on the emptiest frames of the quietest platform, then count crowds."""
    emptiest = (
        sorted(select_images(images, "train"), key=lambda image: image.count)[:20]
        for _, images in list_brt_cameras(data)
    )
    frames = min(emptiest, key=lambda images: np.mean([image.count for image in images]))
    heads = model.head, fit_head(model, frames, PersonalizationTrial(len(frames)))
    crowds = select_images(read_dataset(data / "shanghaitech/part_B_final"), "test")
    examples = (build_example(image, model) for image in crowds)
    before, after = np.sum([[e.predict_count(head) for head in heads] for e in examples], axis=0)
    people = np.mean([image.count for image in frames])
    print(f"after frames of {people:.1f} people, crowds are counted {after / before - 1:+.1%}")


if __name__ == "__main__":
    parts = {
        "losses": compare_losses,
        "self": compare_model_labels,
        "curve": measure_learning_curve,
        "cameras": compare_cameras,
        "pool": compare_pooled_labels,
        "quiet": measure_quiet_scenes,
    }
    for part in sys.argv[2:] or parts:
        print(f"# {part}", flush=True)
        parts[part](CrowdModel.load(threads=1), Path(sys.argv[1]))
