"""Shallow copies of a model, so that sections on several threads share nothing that they change."""

import collections
import copy
import functools
import operator
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

# A module's own tables that its forward pass neither changes nor calls.
_INERT = frozenset(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
}
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_CONTAINERS = (*_MAPPINGS, list, set, collections.deque)
# A longer container is taken for a table of constants, such as a vocabulary.
_LONGEST = 4096

# The name of a module or helper, and that of one of its attributes or buffers.
Entry = tuple[str, str]


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_helper(value: object) -> bool:
    """Whether it is a plain object that a shallow copy can stand in for, such as a config."""
    kind = type(value)
    is_own = kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    is_plain &= hasattr(value, "__dict__") and not isinstance(value, nn.Module)
    return kind is types.SimpleNamespace or is_own and is_plain


class Snapshot:
    """What every module's attributes refer to, and what their lists and dicts hold."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        # The modules, and the helper objects that they hold.
        self.owners: dict[str, Any] = dict(self.modules)
        # The buffers, and the tensors that are plain attributes.
        self.tensors: dict[Entry, Tensor] = {}
        # By id: where it is, itself, and its items. An owner's own dict is under no key.
        self.containers: dict[int, tuple[Entry, Any, list[Any]]] = {}
        for name, module in self.modules.items():
            self._add_owner(name, module)
            self.tensors |= {(name, key): x for key, x in module._buffers.items() if x is not None}
            for key, value in vars(module).items():
                if _is_helper(value) and id(vars(value)) not in self.containers:
                    self._add_owner(f"{name}.{key}".removeprefix("."), value)

    def _add_owner(self, name: str, owner: object) -> None:
        self.owners[name] = owner
        self.containers[id(vars(owner))] = ((name, ""), vars(owner), _items(vars(owner)))
        for key, value in vars(owner).items():
            if type(value) is Tensor and not (value.requires_grad or value.is_meta):
                self.tensors[name, key] = value
            elif key not in _INERT:
                self._add((name, key), value)

    def versions(self) -> list[int]:
        return [0 if x.is_inference() else x._version for x in self.tensors.values()]

    def placed(self, entry: Entry, device: torch.device, *, copy: bool) -> Tensor:
        """One of `tensors` for use on a device. An attribute on the CPU stays, as in `Module.to`."""
        tensor, (name, key) = self.tensors[entry], entry
        stays = tensor.is_cpu and key in vars(self.owners[name])
        return tensor.to(tensor.device if stays else device, copy=copy)

    def _add(self, entry: Entry, value: object) -> None:
        if type(value) in _CONTAINERS and id(value) not in self.containers:
            items = _items(value)
            if len(items) <= _LONGEST or entry[1] in ("_modules", "_parameters", "_buffers"):
                self.containers[id(value)] = (entry, value, items)
                for item in items:
                    self._add(entry, item)

    def is_current(self) -> bool:
        for _, container, items in self.containers.values():
            if (items or container) and not _are_identical(items, _items(container)):
                return False
        return True

    def changes(self) -> set[Entry]:
        changed = set()
        for (name, key), container, items in self.containers.values():
            if _are_identical(items, _items(container)):
                continue
            if key in ("", "_buffers"):
                old = _as_dict(items)
                keys = (
                    each for each in (*old, *container) if old.get(each) is not container.get(each)
                )
                changed |= {(name, each) for each in keys}
            else:
                changed.add((name, key))
        return changed

    def restore(self) -> None:
        for _, container, items in self.containers.values():
            if not _are_identical(items, _items(container)):
                _refill(container, items)


def _as_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(_as_dict(items))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def make_twin(
    snapshot: Snapshot, tensors: dict[int, Tensor], changed: set[Entry]
) -> dict[str, Any]:
    """A copy of each module, by name, with other tensors in place of those that have these ids.

    Methods, hooks and closures that refer to a module then refer to its copy. A helper is copied only if
    the forward pass changes it, or if it has a tensor.
    """
    names = snapshot.modules.keys() | {name for name, _ in (*changed, *snapshot.tensors)}
    twins = dict(snapshot.owners)
    copies: dict[int, Any] = dict(tensors)
    for name in names & twins.keys():
        owner, kind = twins[name], type(twins[name])
        twins[name] = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        copies[id(owner)], copies[id(vars(owner))] = twins[name], vars(twins[name])
    for key, (_, container, _) in snapshot.containers.items():
        if key not in copies:
            copies[key] = copy.copy(container)

    def translate(value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if id(value) in copies or depth > 8:
            return copies.get(id(value), value)
        if kind is tuple and len(value) <= _LONGEST:
            return tuple(translate(item, depth + 1) for item in value)
        if kind is types.MethodType and id(value.__self__) in copies:
            return types.MethodType(
                translate(value.__func__, depth + 1), copies[id(value.__self__)]
            )
        if kind is functools.partial:
            function, args = translate((value.func, value.args), depth + 1)
            keywords = {key: translate(item, depth + 1) for key, item in value.keywords.items()}
            partial = functools.partial(function, *args, **keywords)
            vars(partial).update(vars(value))
            return partial
        if kind is types.FunctionType and (value.__closure__ or value.__defaults__):
            cells = tuple(translate_cell(cell, depth + 1) for cell in value.__closure__ or ())
            defaults = translate(value.__defaults__, depth + 1)
            function = types.FunctionType(value.__code__, value.__globals__, None, defaults, cells)
            function.__kwdefaults__ = value.__kwdefaults__
            vars(function).update(vars(value))
            return function
        return value

    def translate_cell(cell: types.CellType, depth: int) -> types.CellType:
        if cell == types.CellType():
            return cell
        contents = translate(cell.cell_contents, depth)
        return cell if contents is cell.cell_contents else types.CellType(contents)

    for key, (_, _, items) in snapshot.containers.items():
        if items:
            _refill(copies[key], [translate(item) for item in items])
    return twins
