"""The optimizer of a training run: Muon and AdamW, and the exponential moving average (EMA) of the weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from hoplite_core.optim import muon
from hoplite_core.optim.config import Hyperparameters

_MUON_VARIANTS = {
    "muon": (muon.Muon, muon.split_muon_parameters, muon.ADAM_LR_RATIO),
    "relative-muon": (muon.RelativeMuon, muon.split_relative_muon_parameters, muon.RELATIVE_ADAM_LR_RATIO),
}


class EmaOptimizer:
    """An optimizer that updates a model's parameters and their EMA in place, so that a CUDA graph can replay a step.

    Attributes:
        parameters: The model's trainable parameters. Callers write to their `grad` in place.
        ema_model: The model with the averaged weights, or the model itself if `ema_rate` is 1.
    """

    def __init__(self, model: nn.Module, hyperparameters: Hyperparameters) -> None:
        self.parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.ema_model = copy.deepcopy(model) if hyperparameters.ema_rate < 1 else model
        self._model = model
        self._ema_rate = hyperparameters.ema_rate
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)  # allocated once, because a CUDA graph captures its address
        self._lr_ratios = _build_optimizers(self.parameters, hyperparameters)

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        """Step each optimizer at its multiple of `learning_rate`, then update `ema_model`."""
        for optimizer, lr_ratio in self._lr_ratios.items():
            torch.mul(learning_rate, lr_ratio, out=optimizer.param_groups[0]["lr"])
            optimizer.step()
        if self.ema_model is not self._model:
            torch._foreach_lerp_([*self.ema_model.parameters()], [*self._model.parameters()], self._ema_rate)

    def state_dict(self) -> dict[str, Any]:
        """Return the weights, their EMA and the optimizers' state. The tensors are not copied."""
        return {
            "model": self._model.state_dict(),
            "ema_model": self.ema_model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._lr_ratios],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, which may come from another type of device."""
        self._model.load_state_dict(state["model"])
        self.ema_model.load_state_dict(state["ema_model"])
        for optimizer, optimizer_state in zip(self._lr_ratios, state["optimizers"], strict=True):
            param_groups = optimizer.state_dict()["param_groups"]  # these depend on the device
            optimizer.load_state_dict({"state": optimizer_state["state"], "param_groups": param_groups})

    @torch.no_grad()
    def roll_back(self, weights: dict[str, Tensor]) -> None:
        """Load `weights` into the model and its EMA, and zero the optimizers' state, all in place."""
        self._model.load_state_dict(weights)
        self.ema_model.load_state_dict(weights)
        for optimizer in self._lr_ratios:
            for parameter_state in optimizer.state.values():
                torch._foreach_zero_(list(parameter_state.values()))


def _build_optimizers(parameters: list[Tensor], hyperparameters: Hyperparameters) -> dict[torch.optim.Optimizer, float]:
    """Build the optimizers for `parameters`, and map each optimizer to its learning rate multiplier."""
    device = parameters[0].device
    weight_decay = hyperparameters.weight_decay

    def build_adam(adam_parameters: list[Tensor], weight_decay: float) -> torch.optim.AdamW:
        lr = torch.zeros((), device=device)
        return torch.optim.AdamW(
            adam_parameters, lr=lr, weight_decay=weight_decay, fused=True, capturable=device.type == "cuda"
        )

    if hyperparameters.optimizer == "adam":
        return {build_adam(parameters, weight_decay): 1.0}
    muon_class, split_parameters, adam_lr_ratio = _MUON_VARIANTS[hyperparameters.optimizer]
    muon_parameters, adam_parameters = split_parameters(parameters)
    lr_ratios: dict[torch.optim.Optimizer, float] = {}
    if adam_parameters:
        lr_ratios[build_adam(adam_parameters, weight_decay=0)] = adam_lr_ratio
    if muon_parameters:
        lr_ratios[muon_class(muon_parameters, lr=torch.zeros((), device=device), weight_decay=weight_decay)] = 1.0
    return lr_ratios
