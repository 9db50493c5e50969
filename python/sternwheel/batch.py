"""Divides a batch by its samples."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tensors import as_bytes, rebuilt, tensors_in

# A model's positional and keyword arguments.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Where something is among them.
Path = tuple[object, ...]


def _arrays_in(values: Mapping[Any, Any]) -> Iterator[Any]:
    for value in values.values():
        if isinstance(value, Mapping):
            yield from _arrays_in(value)
        elif getattr(value, "ndim", 0):
            yield value


class Batch:
    """A model's arguments. Whatever is as long as the batch has samples is divided, and the rest
    goes to every microbatch whole."""

    def __init__(self, arguments: Arguments, shared: dict[Path, int]) -> None:
        """`shared` has the lengths of what earlier batches showed not to be divided."""
        self.arguments, self.shared = arguments, shared
        self.samples = self._count_samples()
        self.divided: set[Path] = set()
        forms: list[object] = []

        def note(path: Path, value: Any) -> None:
            length = len(value) if getattr(value, "ndim", isinstance(value, list | tuple)) else None
            if length == self.samples and shared.get(path) != length:
                self.divided.add(path)
            elif length is not None:
                shared[path] = length
            kind = (value.dtype, value.dim()) if isinstance(value, Tensor) else type(value)
            forms.append((path, path in self.divided, value if type(value) is bool else kind))

        self._map(note)
        # Batches of one form are likely to take one way through the model.
        self.form = tuple(forms)

    def _count_samples(self) -> int:
        # A list's tensors may each be one sample's, so they count only if there are no others.
        args, kwargs = self.arguments
        arrays = list(_arrays_in(dict(enumerate(args)) | kwargs))
        arrays = arrays or [tensor for tensor in tensors_in(self.arguments) if tensor.dim()]
        lengths = Counter(len(array) for array in arrays)
        if not lengths:
            raise ValueError("the batch has no tensor whose first axis could be the samples")
        # A length of 1 beside others is there to be broadcast.
        samples = max(lengths, key=lambda length: (length != 1, lengths[length]))
        if lengths[1] > lengths[samples] and len(arrays[0]) == 1:
            samples = 1
        if samples == 0:
            raise ValueError("the batch has no samples")
        return samples

    def _map(self, change: Callable[[Path, Any], Any]) -> Arguments:
        def visit(path: Path, value: Any) -> Any:
            if isinstance(value, Tensor):
                return change(path, value)
            if isinstance(value, Mapping):
                return rebuilt(value, {key: visit((*path, key), x) for key, x in value.items()})
            if isinstance(value, list | tuple) and not self._is_by_sample(value):
                return rebuilt(value, [visit((*path, at), item) for at, item in enumerate(value)])
            return change(path, value)

        args, kwargs = self.arguments
        return tuple(visit((at,), value) for at, value in enumerate(args)), visit((), kwargs)

    def _is_by_sample(self, items: list[Any] | tuple[Any, ...]) -> bool:
        """Whether a list has an item for each sample, and is no list of batched tensors."""
        is_batched = (getattr(item, "ndim", 0) and len(item) == self.samples for item in items)
        return len(items) == self.samples and not all(is_batched)

    def pieces(self, most: int) -> list[range]:
        """The samples of each microbatch, as evenly as can be."""
        count = min(most, self.samples)
        starts = [
            at * (self.samples // count) + min(at, self.samples % count) for at in range(count)
        ]
        return [range(*ends) for ends in zip(starts, [*starts[1:], self.samples], strict=True)]

    def take(self, samples: range | list[int]) -> Arguments:
        index = slice(samples.start, samples.stop) if isinstance(samples, range) else samples

        def part(path: Path, value: Any) -> Any:
            if path not in self.divided:
                return value
            if isinstance(value, list | tuple):
                return type(value)(value[at] for at in samples)
            return value[index]

        return self._map(part)

    def fingerprint(self) -> int:
        """What ranks compare, to find out that they have been given the same batch."""
        checksum = 0
        for tensor in tensors_in(self._map(lambda _, value: _as_tensor(value))):
            checksum = zlib.crc32(repr(tuple(tensor.shape)).encode(), checksum)
            checksum = zlib.crc32(as_bytes(tensor.to_dense()), checksum)
        return checksum


def _as_tensor(value: Any) -> Any:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if type(value) is float:
        return torch.tensor(value, dtype=torch.float64)
    return torch.as_tensor(value.copy()) if is_numeric else value
