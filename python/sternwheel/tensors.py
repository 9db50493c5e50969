"""Tensors over the runtime's memory, tensors that are elsewhere, and tensors in containers."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import Memory

# DLPack's code for each type. Any other crosses as integers of its width.
CODES = {
    torch.float32: 2,
    torch.float16: 2,
    torch.float64: 2,
    torch.bfloat16: 4,
    torch.complex128: 5,
}


def wrap(memory: Memory, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A tensor over lent memory, with no copy."""
    tensor = torch._C._from_dlpack(memory.dlpack(CODES.get(dtype, 0), 8 * dtype.itemsize, shape))
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
DTYPE_NAMES = {kind: name for name, kind in DTYPES.items()}


class Missing(BaseException):
    """Something was computed from an `Absent`. A model's `except Exception` must not hide that."""

    def __init__(self, name: str | None) -> None:
        self.name = name


class Absent(Tensor):
    """Stands for a tensor that another section has. It has a shape and a type, and no elements."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # The name of the parameter that it stands for, if it is one.
    stands_for: str | None = None

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Absent":
        return Tensor._make_wrapper_subclass(Absent, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name.startswith("new_") or name.endswith("_like"):
            model = torch.empty((), dtype=args[0].dtype, device=args[0].device)
            return func(model.expand(args[0].shape), *args[1:], **(kwargs or {}))
        absent = (each for each in tensors_in((args, kwargs)) if isinstance(each, Absent))
        raise Missing(next(absent).stands_for)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<tensor of shape {list(self.shape)} in another section>"


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)
    elif type(value) is slice:
        yield from tensors_in((value.start, value.stop))


def rebuilt(container: Any, items: Any) -> Any:
    """A container of the same type, from a list or a dict."""
    kind = dict if isinstance(container, defaultdict) else type(container)
    return getattr(kind, "_make", kind)(items)


def elements_in(value: object) -> int:
    return max(1, sum(tensor.numel() for tensor in tensors_in(value)))


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of some lists, tuples and dicts, with each tensor in them changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple) or isinstance(value, tuple) and hasattr(value, "_make"):
        return rebuilt(value, [map_tensors(change, item) for item in value])
    if isinstance(value, Mapping):
        return rebuilt(value, {key: map_tensors(change, item) for key, item in value.items()})
    return value


def are_same(first: object, second: object) -> bool:
    """Whether two numbers, texts or tensors have one value."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        second = second.to(first.device)
        return bool(((first == second) | first.isnan() & second.isnan()).all())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return are_same(list(first.items()), list(second.items()))
    return type(first) is type(second) and (not is_plain(first) or first == second)


def is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, complex, str, bytes)


def is_storable(value: Any) -> bool:
    """Whether it is a tensor, a number or text, or a list or dict of numbers and texts."""
    if type(value) in (list, dict):
        return all(map(is_plain, [*value, *value.values()] if type(value) is dict else value))
    return is_plain(value) or type(value) is Tensor


def checksum(value: Any) -> int:
    """Of something that is storable."""
    is_tensor = isinstance(value, Tensor)
    return zlib.crc32(as_bytes(value.to_dense()) if is_tensor else repr(value).encode())


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def from_bytes(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
