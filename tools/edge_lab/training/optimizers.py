"""Optimizers whose steps can be captured in a CUDA graph: their learning rates are tensors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from edge_lab.networks.layers import Network
from edge_lab.training.recipe import OptimizerName

_ADAM_RATE_FACTOR = 2.0
"""Beside Muon, Adam has the head and the norms, which start furthest from their optimum."""
_NEW_LAYER_RATE_FACTOR = 4.0
"""Under AdamW, for the layers that do not start from ImageNet."""
_WEIGHT_DECAY = 0.05
_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class Muon(Optimizer):
    """Nesterov momentum, orthogonalized for each filter bank (Jordan et al., 2024).

    `torch.optim.Muon` takes only matrices, and reads its learning rate on the host.
    """

    def __init__(self, filter_banks: Sequence[Tensor], learning_rate: Tensor) -> None:
        super().__init__(filter_banks, {"lr": learning_rate, "rate_factor": 1.0})
        for bank in filter_banks:
            self.state[bank]["momentum"] = torch.zeros_like(bank)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for bank in group["params"]:
            momentum = self.state[bank]["momentum"].lerp_(bank.grad, 1 - _MUON_MOMENTUM)
            update = _orthogonalize_matrix(bank.grad.lerp(momentum, _MUON_MOMENTUM).flatten(1))
            # This gives the update the root mean square of AdamW's, so both take similar rates.
            update = update.reshape(bank.shape) * (0.2 * max(update.shape) ** 0.5)
            bank.sub_(group["lr"] * (update + _WEIGHT_DECAY * bank))


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move every singular value towards 1, with five Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrix.bfloat16()
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def build_optimizers(network: Network, name: OptimizerName) -> list[Optimizer]:
    """Return optimizers that together cover the trainable parameters of `network`."""
    device = network.head.weight.device
    filter_banks = [
        module.weight
        for module in network.trunk.modules()
        if name == "muon" and isinstance(module, nn.Conv2d) and module.groups == 1
    ]
    excluded = set(filter_banks)
    groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    for key, parameter in network.named_parameters():
        if parameter.requires_grad and parameter not in excluded:
            rate_factor, weight_decay = _ADAM_RATE_FACTOR if name == "muon" else 1.0, 0.0
            if name == "adamw":
                is_pretrained = key.startswith(network.pretrained_prefixes)
                rate_factor = 1.0 if is_pretrained else _NEW_LAYER_RATE_FACTOR
                weight_decay = _WEIGHT_DECAY if parameter.ndim > 1 else 0.0
            groups[rate_factor, weight_decay].append(parameter)
    adam_groups = [
        {
            "params": parameters,
            "lr": torch.zeros((), device=device),
            "rate_factor": rate_factor,
            "weight_decay": weight_decay,
        }
        for (rate_factor, weight_decay), parameters in groups.items()
    ]
    is_cuda = device.type == "cuda"
    adam = torch.optim.AdamW(adam_groups, betas=(0.9, 0.99), fused=True, capturable=is_cuda)
    return [adam, Muon(filter_banks, torch.zeros((), device=device))] if filter_banks else [adam]


def set_learning_rate(optimizers: Sequence[Optimizer], learning_rate: float) -> None:
    """Set each parameter group's rate to `learning_rate` times its own factor."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"].fill_(group["rate_factor"] * learning_rate)
