"""What a checkpoint holds of a PyTorch model, beside the runtime's weights and optimizer state."""

import io
import os
import warnings
import zlib
from collections.abc import Container
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from . import ranks
from ._native import Checkpoint
from .cut import Cuts
from .engine import Engine
from .tensors import as_bytes, is_storable, wrap
from .weights import Weights, put

UNTRAINED = "untrained.safetensors"
SEED = "seed"
# The counters and caches that the forward pass keeps outside the model's `state_dict`.
ATTRIBUTES = "attributes.pt"
FROZEN = "the frozen weights' checksum"
# More frozen weights than this are not stored, since they came from files that the caller has.
FROZEN_BYTES = 64 << 20


def _buffers(weights: Weights) -> dict[str, Tensor]:
    persistent = weights.model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in weights.model.named_buffers() if name in persistent}


def _frozen(weights: Weights) -> tuple[list[str], bool]:
    """Their names, and whether they are stored."""
    names = [name for name in weights.parameters if name not in weights.trained]
    return names, sum(weights.parameters[name].nbytes for name in names) <= FROZEN_BYTES


def _checksum(weights: Weights, names: list[str]) -> str:
    checksum = 0
    for name in names:
        checksum = zlib.crc32(as_bytes(weights.read(name)), zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"


def _attributes(engine: Engine, stored: Container[str]) -> bytes:
    kept = [entry for entry in sorted(engine.kept) if ".".join(entry).lstrip(".") not in stored]
    values = {(name, key): getattr(engine.snapshot.owners[name], key) for name, key in kept}
    torch.save({entry: x for entry, x in values.items() if is_storable(x)}, data := io.BytesIO())
    return data.getvalue()


def save(engine: Engine, folder: str | os.PathLike[str], keep: int, seed: int) -> None:
    """An interrupt is raised only once the checkpoint is on the disk."""
    weights, facts, attachments = engine.weights, {}, {}
    is_again = engine.stored and engine.stored[:2] == (Path(folder).resolve(), engine.steps)
    if is_again and any(ranks.share(engine.trainer, engine.is_edited())):
        raise ValueError(
            f"{folder} has a checkpoint of step {engine.steps} from before the model was edited; "
            "save to another folder"
        )
    if engine.rank == 0:
        (frozen, is_stored), tensors = _frozen(weights), _buffers(weights)
        if is_stored:
            tensors |= {name: weights.read(name) for name in frozen}
        else:
            facts[FROZEN] = _checksum(weights, frozen)
        copies = {name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}
        attachments = {UNTRAINED: safetensors.torch.save(copies), SEED: str(seed).encode()}
        attachments[ATTRIBUTES] = _attributes(engine, tensors.keys())
    weights.take_edits()
    has_started, interrupts = engine.has_started, list[BaseException]()
    if not has_started:
        # A checkpoint does not depend on the cut, so any will do.
        names, count = list(weights.trained), engine.layout.sections
        engine.start(
            Cuts(set(), {}, [0] * (count - 1), [names[at::count] for at in range(count)]), False
        )
    try:
        engine.trainer.save(folder, keep, facts, attachments, interrupts.append)
    finally:
        if not has_started:
            engine.stop()
    if not has_started:
        # The trainer that starts later may then go on saving there.
        engine.resumes_from = folder
    engine.note_stored(folder)
    if interrupts:
        raise interrupts[0]


def resume(engine: Engine, folder: str | os.PathLike[str]) -> int | None:
    """Returns the seed of the folder's newest sound checkpoint, if it has any."""
    weights, checkpoint = engine.weights, Checkpoint.newest(folder)
    if checkpoint is None:
        return None
    for fault in checkpoint.passed_over:
        warnings.warn(f"a damaged checkpoint is passed over: {fault}", stacklevel=3)
    untrained, seed = checkpoint.attachment(UNTRAINED), checkpoint.attachment(SEED)
    if untrained is None or seed is None:
        raise ValueError(f"{checkpoint.path} was not saved by a `Pipeline`")
    (frozen, is_stored), targets = _frozen(weights), _buffers(weights)
    if is_stored:
        targets |= {name: weights.parameters[name] for name in frozen}
    elif checkpoint.fact(FROZEN) != _checksum(weights, frozen):
        raise ValueError(f"{checkpoint.path} was trained with other frozen weights")
    stored = safetensors.torch.load(untrained)
    shapes = checkpoint.shapes | {name: list(tensor.shape) for name, tensor in stored.items()}
    wanted = {name: list(tensor.shape) for name, tensor in (weights.trained | targets).items()}
    for name in sorted(shapes.keys() | wanted.keys()):
        if shapes.get(name) != wanted.get(name):
            saved, here = (each.get(name, "missing") for each in (shapes, wanted))
            raise ValueError(f"`{name}` is {saved} in {checkpoint.path}, but {here} in the model")
        if (name in stored) != (name in targets):
            raise ValueError(f"`{name}` is trained in only one of {checkpoint.path} and the model")

    if engine.has_started:
        engine.trainer.resume(folder)
    else:
        engine.resumes_from, weights.checkpoint = folder, checkpoint
        for name, parameter in weights.trained.items():
            if not parameter.is_meta:
                parameter.detach().copy_(
                    wrap(checkpoint.weight(name), torch.float32, parameter.shape)
                )
    for name, target in targets.items():
        if target.is_meta:
            put(target, stored[name].to(target.dtype))
        else:
            target.detach().copy_(stored[name])
    weights.forget_copies()
    engine.forget_twins()
    if attributes := checkpoint.attachment(ATTRIBUTES):
        values = torch.load(io.BytesIO(attributes), "cpu", weights_only=True)
        engine.keep_state({0: {e: x for e, x in values.items() if e[0] in engine.snapshot.owners}})
    engine.steps = checkpoint.step
    engine.note_stored(folder)
    return int(seed)
