"""The site's side of FedProx and SCAFFOLD, for PyTorch. See docs/python.md for examples."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import SupportsFloat

import torch

from . import _arguments as arguments
from ._variates import LOST_ID, VARIATE_KEY, ZERO_ID, Variates
from .errors import Invalid, Refused
from .tensors import to_contiguous_array, to_torch
from .worker import Task

_CONTROL_PREFIX = "control/"

Metrics = Mapping[str, SupportsFloat] | None
Tensors = dict[str, torch.Tensor]


class _Corrector:
    def __init__(self, network: torch.nn.Module) -> None:
        self._network = network
        self._task_tensors: Tensors = {}  # the network's tensors that the task names

    def _load_model(self, model: Tensors) -> None:
        unknown = self._network.load_state_dict(model, strict=False).unexpected_keys
        if unknown:
            raise Invalid(f"the task has the tensor {unknown[0]!r}, which the network lacks")
        state = self._network.state_dict(keep_vars=True)
        self._task_tensors = {name: state[name] for name in model}

    def _get_trainable_tensors(self) -> dict[torch.Tensor, str]:
        """Tied weights have several names, but appear once in the result."""
        return {tensor: name for name, tensor in self._task_tensors.items() if tensor.requires_grad}

    def _get_model(self) -> Tensors:
        state = self._network.state_dict()
        return {name: state[name] for name in self._task_tensors}


def _get_gradient(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class FedProx(_Corrector):
    """Adds (μ/2)‖w - the task's w‖² to the loss, with the μ in the task's config under "mu"."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__(network)
        self._initial_values: dict[torch.Tensor, torch.Tensor] = {}
        self._mu = 0.0

    def load(self, task: Task) -> None:
        """Loads the model of `task` into the network."""
        if "mu" not in task.config:
            raise Invalid("FedProx needs mu in the job's config, as in config: {mu: 0.01}")
        self._mu = arguments.to_number("the config's mu", task.config["mu"])
        self._load_model(to_torch(task.params))
        self._initial_values = {
            parameter: parameter.detach().clone() for parameter in self._get_trainable_tensors()
        }

    @torch.no_grad()
    def correct(self) -> None:
        """Call it between backward() and the optimiser's step()."""
        for parameter, initial in self._initial_values.items():
            _get_gradient(parameter).add_(parameter - initial, alpha=self._mu)

    def reply(self, task: Task, weight: SupportsFloat = 1, metrics: Metrics = None) -> bool:
        """As task.reply, with the network's tensors."""
        return task.reply(self._get_model(), weight, metrics)


class Scaffold(_Corrector):
    """Adds the server's control variate, minus the site's, to each gradient.

    The site's next variate is the mean of its uncorrected gradients. With plain SGD that is the
    paper's option II; it needs no learning rate, so it also works with any other optimiser.

    `state` is a directory for this site only, in which its variates persist. Up to `history_bytes`
    of earlier variates are kept, for rounds that are replayed.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        state: arguments.Path,
        *,
        history_bytes: int = 256 << 20,
    ) -> None:
        super().__init__(network)
        arguments.to_path("state", state)
        self._variates = Variates(Path(state), arguments.to_count("history_bytes", history_bytes))
        self._server_variate: Tensors = {}
        self._site_variate: Tensors = {}
        self._site_variate_id = ZERO_ID
        self._corrections: dict[torch.Tensor, torch.Tensor] = {}
        self._gradient_sums: dict[torch.Tensor, torch.Tensor] = {}
        self._step_count = 0

    def load(self, task: Task) -> None:
        """Loads the model of `task` into the network. Works for any task, also an evaluation."""
        model = to_torch(task.params)
        controlled = [name for name in model if _CONTROL_PREFIX + name in model]
        self._server_variate = {name: model.pop(_CONTROL_PREFIX + name) for name in controlled}
        self._load_model(model)
        if controlled:
            self._variates.drop_uncounted(task)
        self._site_variate_id, variate = (
            self._variates.load_counted(task) if controlled else (ZERO_ID, {})
        )
        self._site_variate = to_torch(variate)
        self._corrections = {
            parameter: (self._server_variate[name] - self._site_variate.get(name, 0)).to(
                parameter.device
            )
            for parameter, name in self._get_trainable_tensors().items()
            if name in self._server_variate
        }
        self._gradient_sums = {
            key: torch.zeros_like(value) for key, value in self._corrections.items()
        }
        self._step_count = 0

    @torch.no_grad()
    def correct(self) -> None:
        """Call it between backward() and the optimiser's step()."""
        if not self._server_variate:
            raise Invalid("the task has no control variates: the job needs workflow: scaffold")
        for parameter, correction in self._corrections.items():
            gradient = _get_gradient(parameter)
            self._gradient_sums[parameter].add_(gradient)
            gradient.add_(correction)
        self._step_count += 1

    def reply(self, task: Task, weight: SupportsFloat = 1, metrics: Metrics = None) -> bool:
        """As task.reply, with the network's tensors and the change of the site's variate."""
        has_trained = self._step_count > 0 and arguments.to_number("weight", weight) > 0
        new_variate = {
            name: (self._gradient_sums[tensor] / self._step_count).cpu()
            for name, tensor in self._task_tensors.items()
            if has_trained and tensor in self._gradient_sums
        }
        controls = {
            _CONTROL_PREFIX + name: server + (new_variate[name] - self._site_variate.get(name, 0))
            if name in new_variate
            else server
            for name, server in self._server_variate.items()
        }
        # Save first: the broker may count the reply, and this process crash before the ack.
        variate_id = self._site_variate_id
        if new_variate and variate_id != LOST_ID:
            variate = {
                name: to_contiguous_array(name, value) for name, value in new_variate.items()
            }
            variate_id = self._variates.add(task, variate)
        if controls:
            metrics = {**(metrics or {}), VARIATE_KEY: variate_id}
        try:
            return task.reply(self._get_model() | controls, weight, metrics)
        except (Refused, TypeError, ValueError):
            self._variates.drop_uncounted(task)
            raise
