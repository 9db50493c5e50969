"""Reads a torch.optim optimizer's settings. The runtime does its updates."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .errors import Unsupported

KINDS = {
    torch.optim.SGD: "sgd",
    torch.optim.Adagrad: "adagrad",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adamw",
}
# Each changes the result, unless it is zero or false.
MISSING_OPTIONS = ("dampening", "amsgrad", "maximize", "lr_decay", "differentiable")


@dataclass(frozen=True)
class Rule:
    kind: str
    lr: float
    weight_decay: float
    momentum: float
    nesterov: bool
    betas: tuple[float, ...]
    eps: float
    initial_accumulator: float


class Groups:
    """An optimizer's parameter groups, by the names of the parameters that are trained."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer, self.title = optimizer, type(optimizer).__name__
        if type(optimizer) not in KINDS:
            raise Unsupported(
                f"the optimizer {self.title} is not supported; "
                "use torch.optim's SGD, Adagrad, Adam or AdamW itself"
            )
        # `load_state_dict` replaces it.
        self.state: object = None
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.has_momentum = any(group.get("momentum") for group in optimizer.param_groups)
        listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter in listed:
            if parameter not in self.names:
                raise Unsupported(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} "
                    "that is not the model's"
                )
        wanted = {
            parameter for parameter in listed if parameter.requires_grad and parameter.numel()
        }
        self.trained = {name: p for p, name in self.names.items() if p in wanted}
        if not self.trained:
            raise ValueError("none of the optimizer's parameters requires a gradient")
        self.read()

    def read(self) -> list[tuple[list[str], Rule]]:
        """The settings as they are now, which a scheduler may have changed."""
        if self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks:
            raise Unsupported(f"the hooks on this {self.title}'s step would never be called")
        state = self.optimizer.state
        if state is not self.state and any(float(x.get("step", bool(x))) for x in state.values()):
            raise Unsupported(
                f"this {self.title} has state from earlier steps, which would be lost; "
                "give a new one, and use `resume` to go on from a checkpoint"
            )
        self.state = state
        rules = [(self._members(group), self._rule(group)) for group in self.optimizer.param_groups]
        if sum(len(members) for members, _ in rules) < len(self.trained):
            gone = min(self.trained.keys() - {name for members, _ in rules for name in members})
            raise Unsupported(f"`{gone}` has left the optimizer; freeze it instead")
        return rules

    def note_step(self) -> None:
        """Keeps a scheduler from warning that the optimizer has not stepped."""
        vars(self.optimizer)["_opt_called"] = True

    def _members(self, group: dict[str, Any]) -> list[str]:
        members = []
        for parameter in group["params"]:
            name = self.names.get(parameter, "a new parameter")
            if name in self.trained:
                members.append(name)
                if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                    raise Unsupported(f"the hook on the gradient of `{name}` would never be called")
            elif parameter.requires_grad and parameter.numel():
                raise Unsupported(
                    f"`{name}` was not trained when the pipeline was made, and cannot start now; "
                    "make the pipeline before freezing what is to be unfrozen later"
                )
        return members

    def _rule(self, group: dict[str, Any]) -> Rule:
        for option in MISSING_OPTIONS:
            if group.get(option):
                raise Unsupported(f"{self.title}'s `{option}` is not supported")
        kind = KINDS[type(self.optimizer)]
        if group.get("momentum") and not self.has_momentum:
            raise Unsupported("`momentum` cannot be turned on after the pipeline is made")
        if kind == "sgd" and self.has_momentum:
            kind = "momentum"
        if "decoupled_weight_decay" in group:
            kind = "adamw" if group["decoupled_weight_decay"] else "adam"
        return Rule(
            kind=kind,
            lr=float(group["lr"]),
            weight_decay=float(group["weight_decay"]),
            momentum=float(group.get("momentum", 0)),
            nesterov=bool(group.get("nesterov")),
            betas=tuple(map(float, group.get("betas", (0, 0)))),
            eps=float(group.get("eps", 0)),
            # PyTorch ignores a group's own.
            initial_accumulator=float(self.optimizer.defaults.get("initial_accumulator_value", 0)),
        )
