"""Reuse recent crops, so that a GPU never waits for the loader, and mine hard negatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_PRIORITY = 8.0


class ReplayBuffer:
    """A ring of crops on the training device. Negatives are drawn by the network's error."""

    def __init__(self, capacity: int, example: Sequence[Tensor]) -> None:
        """Allocate `capacity` rows shaped like those of `example`, rounded up to whole batches."""
        self._batch_size = len(example[0])
        capacity += -capacity % self._batch_size
        self._buffers = [t.new_zeros(capacity, *t.shape[1:]) for t in example]
        self._priorities = torch.zeros(capacity, device=example[0].device)
        self._next_index = 0

    def add_batch(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the oldest rows with `tensors`, which are shaped like the example."""
        rows = slice(self._next_index, self._next_index + self._batch_size)
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer[rows] = tensor
        self._priorities[rows] = 1
        self._next_index = rows.stop % len(self._priorities)

    def sample_batch(self) -> tuple[Tensor, list[Tensor]]:
        """Return the indices and the tensors of a batch drawn in proportion to priority."""
        indices = torch.multinomial(self._priorities, self._batch_size, replacement=True)
        return indices, [buffer[indices] for buffer in self._buffers]

    def update_priorities(self, indices: Tensor, false_counts: Tensor) -> None:
        """Set the priorities of the rows `indices` from their `false_counts`, (N,), in people."""
        self._priorities[indices] = (1 + 4 * false_counts.nan_to_num()).clamp(max=_MAX_PRIORITY)


def perturb_batch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Mirror half of the crops and change their photometry, so that no two draws are the same.

    `tensors` are frames, maps and loss weights as in `Batch`, then any teacher outputs.
    """
    frames, maps, loss_weights, *teacher_outputs = tensors

    def sample_uniform(low: float = 0, high: float = 1, channel_count: int = 1) -> Tensor:
        shape = len(frames), 1, 1, channel_count
        return low + (high - low) * torch.rand(shape, device=frames.device)

    is_mirrored = sample_uniform() < 0.5

    def mirror_grid(grid: Tensor) -> Tensor:
        # The last four channels are the distances to a box's left, top, right and bottom.
        swapped = torch.cat(
            [grid[:, :-4], grid[:, -2:-1], grid[:, -3:-2], grid[:, -4:-3], grid[:, -1:]], 1
        )
        return torch.where(is_mirrored, swapped.flip(3), grid)

    pixels = torch.where(is_mirrored, frames.flip(2), frames).float() / 255
    mix = sample_uniform(0.1, 1, 3)
    gray = (pixels * mix / mix.sum(3, keepdim=True)).sum(3, keepdim=True)
    pixels = torch.where(sample_uniform() < 0.1, gray, pixels)
    is_dark = sample_uniform() < 0.1
    gamma = sample_uniform(0.8, 1.25) * torch.where(is_dark, sample_uniform(1, 1.4), 1)
    gain = sample_uniform(0.93, 1.07, 3) * torch.where(is_dark, sample_uniform(0.25, 0.7), 1)
    noise_std = torch.where(is_dark | (sample_uniform() < 0.1), sample_uniform(0, 0.02), 0)
    pixels = pixels**gamma * gain + noise_std * torch.randn_like(pixels[..., :1])
    frames = (255 * pixels).round().clamp(0, 255).to(torch.uint8)
    return [frames, mirror_grid(maps), loss_weights, *map(mirror_grid, teacher_outputs)]
