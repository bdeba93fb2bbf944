"""One seeded run of one algorithm."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edge_agent.common.arrays import Floats
from edge_agent.engines.head import Head
from edge_agent.errors import UserError
from edge_lab.evaluate import AP_MIN_SCORE, compute_average_precision
from edge_lab.simulation.corpus import Corpus, ProgressWrapper
from edge_lab.simulation.experiment import Experiment
from edge_lab.simulation.federations import AlgorithmFederation, CameraRuleFederation, FrameClient
from edge_lab.simulation.frames import TrainingFrame
from edge_lab.simulation.models import TorchModelAdapter, build_model
from edge_lab.simulation.partitions import Owners, partition_images
from edge_lab.simulation.rounds import run_rounds
from edge_lab.simulation.scoring import score_counts
from edge_lab.simulation.summary import BASELINES
from edge_lab.training.numerics import make_repeatable

Predictions = dict[TrainingFrame, Any]
"""Each frame's count, or its `Detections`."""
_DECODER = Head(np.eye(6, 5, -1, np.float32), np.zeros(6, np.float32))
"""Turns the five box outputs into boxes, as a camera does."""


def get_metric_name(experiment: Experiment) -> str:
    """Return the main metric of `experiment.task`."""
    return "ap50" if experiment.task == "detection" else "mae"


def predict_frames(
    adapter: TorchModelAdapter, frames: Sequence[TrainingFrame], weights: Floats
) -> Predictions:
    """Return each frame's count, or its detections, at `weights`."""
    batches = adapter.predict(frames, weights) if frames else ()
    outputs = (
        pair for batch, _ in batches for pair in zip(batch.density, batch.boxes, strict=True)
    )
    predictions: Predictions = {}
    for frame, (density, boxes) in zip(frames, outputs, strict=True):
        rows, columns = frame.maps.shape[1:]
        if len(boxes):
            cells = boxes[:, :rows, :columns].permute(1, 2, 0).numpy()
            predictions[frame] = _DECODER.compute_detections(cells, frame.frame_wh, AP_MIN_SCORE)
        else:
            region = 1 if frame.region is None else frame.region
            predictions[frame] = float((density[:rows, :columns] * region).sum())
    return predictions


def score_predictions(predictions: Predictions, experiment: Experiment) -> dict[str, float]:
    """Return `ap50` and `ap50_95` for detection, or else `mae` and `rmse` in people."""
    if experiment.task == "detection":
        images = [frame.image for frame in predictions]
        ap, ap50 = compute_average_precision(images, list(predictions.values()))
        return {"ap50": round(ap50, 4), "ap50_95": round(ap, 4)}
    scores = score_counts(predictions.values(), (frame.image.count for frame in predictions))
    return {name: round(value, 4) for name, value in scores.items()}


ExperimentResult = dict[str, Any]


def run_experiment(experiment: Experiment, track: ProgressWrapper = iter) -> ExperimentResult:
    """Return the metrics that docs/research.md lists. Raises `UserError`."""
    with make_repeatable(experiment.seed):
        return _ExperimentRunner(experiment, track).run()


class _ExperimentRunner:
    def __init__(self, experiment: Experiment, track: ProgressWrapper) -> None:
        self._experiment, self._track, corpus = experiment, track, Corpus.load_cached(experiment)
        partition = partition_images(
            corpus.train, corpus.test, experiment, corpus.compute_embedding
        )
        train_variances = [partition.variances[index] for index in partition.train]
        variances = train_variances + [0] * len(corpus.test)
        frames = corpus.load_frames([*corpus.train, *corpus.test], variances, track)
        train_frames, self._test_frames = frames[: len(corpus.train)], frames[len(corpus.train) :]
        self._test_frames_by_client = self._group_by_client(self._test_frames, partition.test)
        self._adapter = TorchModelAdapter(build_model(experiment, train_frames), experiment)
        rng = np.random.default_rng([experiment.seed, 1])
        groups = self._group_by_client(train_frames, partition.train)
        groups = [train_frames] if experiment.algorithm == "central" else groups
        self._clients = {
            index: FrameClient(group, self._adapter, experiment, rng.spawn(1)[0])
            for index, group in enumerate(groups)
            if group
        }
        self._check_windows_are_disjoint()
        is_camera_rule = experiment.algorithm == "camera"
        federation_class = CameraRuleFederation if is_camera_rule else AlgorithmFederation
        self._federation = federation_class(experiment, self._clients, rng)
        self._history: list[dict[str, float]] = []
        self._predictions: Predictions = {}

    def _group_by_client(
        self, frames: Sequence[TrainingFrame], client_indices: Owners
    ) -> list[list[TrainingFrame]]:
        groups: list[list[TrainingFrame]] = [[] for _ in range(self._experiment.client_count)]
        for frame, index in zip(frames, client_indices, strict=True):
            groups[index].append(frame)
        return groups

    def _check_windows_are_disjoint(self) -> None:
        windows = [w for client in self._clients.values() for w in client.data_source.items]
        if self._experiment.private and len(set(windows)) < len(windows):
            raise UserError(
                "this skew gives one minute's frames to several clients, so that minute would "
                "spend its privacy several times; use scene skew, or leave out epsilon"
            )

    def run(self) -> ExperimentResult:
        experiment = self._experiment
        progress = iter(self._track(range(experiment.rounds + 1)))

        def record_round(round_number: int) -> None:
            next(progress)
            if round_number % experiment.score_every == 0 or round_number == experiment.rounds:
                self._predictions = self._predict_test_frames(*self._federation.get_weights())
                scores = score_predictions(self._predictions, experiment)
                self._history.append({"round": round_number, **scores})

        record_round(0)
        cpu_time_s = run_rounds(self._federation, record_round)
        next(progress, None)
        is_baseline = experiment.algorithm in BASELINES
        return self._summarize_scores() | {
            "history": self._history,
            "by_client": self._score_clients(),
            "client_frames": [len(client.frames) for client in self._clients.values()],
            "parameters": len(self._adapter.initial_weights),
            "bytes_each_way": 0 if is_baseline else self._federation.bytes_each_way,
            "epsilon": experiment.epsilon if experiment.private else None,
            "seconds": round(cpu_time_s, 2),
        }

    def _predict_test_frames(self, shared: Floats, by_client: Mapping[int, Floats]) -> Predictions:
        """Use each client's own weights on its test frames, or `shared` if it has none."""
        if not by_client:
            return predict_frames(self._adapter, self._test_frames, shared)
        predictions: Predictions = {}
        for index, frames in enumerate(self._test_frames_by_client):
            predictions |= predict_frames(self._adapter, frames, by_client.get(index, shared))
        return predictions

    def _summarize_scores(self) -> ExperimentResult:
        experiment, federation = self._experiment, self._federation
        stages = {"before": self._history[0], "after": self._history[-1]}
        if experiment.algorithm == "pfpa" and not experiment.private:
            assert isinstance(federation, AlgorithmFederation)
            personal_weights = federation.fit_personal_weights()
            predictions = self._predict_test_frames(federation.get_weights()[0], personal_weights)
            stages["personal"] = score_predictions(predictions, experiment)
        return {
            metric: {experiment.split: {stage: scores[metric] for stage, scores in stages.items()}}
            for metric in sorted(self._history[0].keys() - {"round"})
        }

    def _score_clients(self) -> list[float]:
        metric = get_metric_name(self._experiment)
        return [
            score_predictions({f: self._predictions[f] for f in frames}, self._experiment)[metric]
            for frames in self._test_frames_by_client
            if any(frame.image.count for frame in frames)
        ]
