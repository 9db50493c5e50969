"""Random numbers: the same under any cut in training, and none at all in a check."""

import contextlib
import functools
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .tensors import as_bytes, from_bytes

# The generators belong to the whole process, so one section at a time may draw.
LOCK = threading.Lock()


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def torch_states(device: torch.device) -> list[bytes]:
    return [bytes(as_bytes(generator.get_state())) for generator in _generators(device)]


def python_state() -> int:
    """A number that changes whenever `random` or numpy draws."""
    _, keys, position, *_ = np.random.get_state()
    return hash((random.getstate(), np.asarray(keys).tobytes(), position))


def begin(device: torch.device, seed: int, states: list[bytes]) -> None:
    """Starts a microbatch's draws.

    Torch goes on from the states at the cut, since a replay draws nothing. Python's own code is run
    again from the top, and so are its generators.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for at, generator in enumerate(_generators(device)):
        if states:
            generator.set_state(from_bytes(states[at], torch.uint8, [len(states[at])]))
        else:
            generator.manual_seed(seed)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Leaves the caller's generators as they were."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    generators = [(each, each.get_state()) for each in (torch.default_generator, *gpus)]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        for generator, state in generators:
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)


def _pattern(like: Tensor) -> Tensor:
    """Numbers between 0 and 1, which are the same for every sample."""
    length = like.shape[-1] if like.dim() > 1 else 1
    row = (0.5 + 0.618034 * torch.arange(length, device=like.device)) % 1
    return row if like.dim() > 1 else row[0]


@functools.cache
def _rates_of(func: Any) -> list[str]:
    return [each.name for each in func._schema.arguments if each.name in ("dropout_p", "dropout")]


class Steady(TorchDispatchMode):
    """Replaces torch's draws with fixed numbers, so that runs on other samples can be compared."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # What C++ calls on its own would otherwise look like a call of the model's.
        with torch._C.DisableTorchFunction():
            # A fused dropout's backward pass draws its mask again.
            if torch.Tag.nondeterministic_seeded in func.tags or _rates_of(func):
                return self._steadied(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    def _steadied(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        if name == "native_dropout":
            return func(args[0], 0.0, True)
        if _rates_of(func):
            return func(**given | dict.fromkeys(_rates_of(func), 0.0))
        if name == "multinomial":
            best = args[0].argmax(-1, keepdim=True)
            return best.expand(*best.shape[:-1], given["num_samples"]).clone()
        result = func(*args, **kwargs)
        if name == "bernoulli":
            # Dropout keeps everything. Given chances are compared, as a mask of labels would be.
            has_chances = func.overloadpacket.__name__ == "bernoulli" and "p" not in given
            return result.copy_(_pattern(result) < args[0]) if has_chances else result.fill_(1)
        if name == "randperm":
            return result.copy_(torch.arange(len(result)).flip(0))
        if name == "randint":
            low = given.get("low", 0)
            return result.copy_(low + _pattern(result) * (given["high"] - low))
        return result.copy_(_pattern(result)) if isinstance(result, Tensor) else result
