"""What a forward pass's calls returned, with numbers in place of tensors.

A tape holds only what `marshal` writes, so that reading one from another rank runs no code.
"""

import dataclasses
import functools
import sys
import weakref
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tensors import DTYPE_NAMES, DTYPES, Absent

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_CPU = torch.device("cpu")
TENSOR, NAMED, SIZE, DTYPE, DEVICE, ARRAY, SEQUENCE, FIELDS, LIVE = range(9)

# A site, and how often the tape had it before.
Origin = tuple[int, int]


class Unwritable(Exception):
    """A value of a type that no tape can hold."""


@functools.cache
def _type_name(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _named_type(name) is not kind:
        raise Unwritable(name)
    return name


@functools.cache
def _named_type(name: str) -> Any:
    """A type of container that is already loaded, if the name is one's."""
    module, _, path = name.partition(":")
    kind: Any = sys.modules.get(module)
    for part in path.split("."):
        kind = getattr(kind, part, None)
    is_container = isinstance(kind, type) and (
        issubclass(kind, tuple | list | dict) or dataclasses.is_dataclass(kind)
    )
    return kind if is_container else None


class Tape:
    def __init__(
        self, device: torch.device, named: dict[str, Tensor], names: dict[int, str]
    ) -> None:
        """`named` are the section's own parameters and buffers, and `names` has them by id."""
        self.device, self.named, self.names = device, named, names
        # Each call's site and result.
        self.entries: list[tuple[int, Any]] = []
        # For each tensor: its shape, its type, whether it is on the CPU, and the entry that made it.
        self.forms: list[tuple[tuple[int, ...], str, bool, int]] = []
        # Weak, so that the tape keeps nothing alive.
        self.tensors: dict[int, weakref.ref[Tensor]] = {}
        self.numbers: dict[int, int] = {}

    def register(self, number: int, tensor: Tensor) -> None:
        self.tensors[number], self.numbers[id(tensor)] = weakref.ref(tensor), number

    def add(self, tensor: Tensor) -> int:
        number, dtype = len(self.forms), DTYPE_NAMES[tensor.dtype]
        self.forms.append((tuple(tensor.shape), dtype, tensor.is_cpu, len(self.entries)))
        self.register(number, tensor)
        return number

    def encode(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, Tensor):
            number = self.numbers.get(id(value))
            if number is not None and self.tensors[number]() is value:
                return (TENSOR, number)
            name = self.names.get(id(value))
            return (TENSOR, self.add(value)) if name is None else (NAMED, name)
        if kind is torch.Size:
            return (SIZE, tuple(value))
        if kind is torch.dtype:
            return (DTYPE, DTYPE_NAMES[value])
        if kind is torch.device:
            return (DEVICE, None if value == self.device else str(value))
        if isinstance(value, tuple | list):
            return (SEQUENCE, _type_name(kind), [self.encode(item) for item in value])
        if isinstance(value, dict) and all(type(key) in _PLAIN for key in value):
            return (FIELDS, _type_name(kind), {key: self.encode(x) for key, x in value.items()})
        if dataclasses.is_dataclass(value) and all(f.init for f in dataclasses.fields(value)):
            fields = {
                f.name: self.encode(getattr(value, f.name)) for f in dataclasses.fields(value)
            }
            return (FIELDS, _type_name(kind), fields)
        if kind is np.ndarray and not value.dtype.hasobject:
            return (ARRAY, value.dtype.str, value.shape, value.tobytes())
        raise Unwritable(kind.__name__)

    def decode(self, code: Any) -> Any:
        if type(code) is not tuple:
            return code
        tag, first = code[0], code[1]
        if tag == TENSOR:
            known = self.tensors.get(first)
            tensor = known and known()
            if tensor is None:
                shape, dtype, is_cpu, _ = self.forms[first]
                tensor = Absent.of(shape, DTYPES[dtype], _CPU if is_cpu else self.device)
                self.register(first, tensor)
            return tensor
        if tag == SIZE:
            return torch.Size(first)
        if tag == NAMED:
            return self.named[first]
        if tag == DTYPE:
            return DTYPES[first]
        if tag == DEVICE:
            return self.device if first is None else torch.device(first)
        if tag == ARRAY:
            return np.frombuffer(code[3], first).reshape(code[2]).copy()
        kind = _named_type(first)
        if tag == SEQUENCE:
            return getattr(kind, "_make", kind)([self.decode(item) for item in code[2]])
        fields = {key: self.decode(item) for key, item in code[2].items()}
        return kind(fields) if kind in (dict, OrderedDict) else kind(**fields)

    def computed(self) -> int:
        """How many entries there are up to the last that may have returned a tensor."""
        count = len(self.entries)
        for _, code in reversed(self.entries):
            if type(code) is tuple and code[0] in (TENSOR, SEQUENCE, FIELDS):
                break
            count -= 1
        return count

    def alive(self) -> list[tuple[int, Tensor, Origin | None]]:
        """The tensors with elements that something still refers to, and the calls that made them."""
        seen: Counter[int] = Counter()
        origins = []
        for site, _ in self.entries:
            origins.append((site, seen[site]))
            seen[site] += 1
        found = []
        for number, reference in self.tensors.items():
            tensor = reference()
            if tensor is not None and type(tensor) is not Absent:
                entry = self.forms[number][3]
                found.append(
                    (number, tensor, origins[entry] if 0 <= entry < len(origins) else None)
                )
        return found
