"""Runs the caller's own model on a few samples, and notes all that it does.

It copies one parameter at a time to the device, and keeps nothing for a backward pass. So it needs little
memory, and changes no weight.
"""

import contextlib
import functools
import gc
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import randomness
from .batch import Arguments
from .errors import Unsupported
from .loss import ARITHMETIC, EXTREMES, QUOTIENTS, REDUCTIONS, are_numbers, count_of, loss_in
from .sites import SET_GRAD, place_of, site_of
from .tape import Tape, Unwritable
from .tensors import are_same, elements_in, map_tensors, tensors_in
from .twin import Entry, Snapshot
from .weights import PLAIN_TYPES, Weights

# Calls that look at a tensor, and not at its elements.
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_PLACES = ("device", "is_cuda", "is_cpu", "is_meta")
_LOOKS = frozenset(
    ("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "layout", "is_nested")
    + ("dtype", "element_size", "is_floating_point", "is_complex", "is_sparse", "requires_grad")
    + _PLACES
)


@dataclass(slots=True)
class Op:
    """One call of torch. Tensors are known by their numbers in the trace."""

    site: int
    name: str
    module: str
    reads: list[int]
    parameters: list[str]
    # Those of its first tensor and of its first result.
    shapes: tuple[tuple[int, ...] | None, tuple[int, ...] | None]
    writes: list[int] = field(default_factory=list)
    # With an estimate for its backward pass.
    seconds: float = 0.0
    saved_bytes: int = 0
    # The sum of its result's magnitudes.
    size: float | None = None
    # Its node in autograd's graph, and at the end whether the loss's gradient passes through it.
    node: Any = None
    trains: bool = False
    # The items of a reduction to one number, two numbers' values, or what a branch decided.
    items: float | None = None
    operands: list[float] | None = None
    decision: bool | None = None
    # The plain number that it divides by.
    divisor: float | None = None
    # Whether it is computed from parameters alone.
    is_constant: bool = False
    uses_batch_statistics: bool = False

    def __str__(self) -> str:
        inside = f" in `{self.module}`" if self.module else ""
        return f"`{self.name}`{inside} ({place_of(self.site)})"


@dataclass(slots=True)
class Call:
    """One call of a module, which made the ops from `first` up to `end`."""

    name: str
    first: int
    may_cut: bool
    end: int = 0
    children: list["Call"] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    # Whether a tape could stand in for it, as far as its result and Python's generators go.
    may_skip: bool = True


@dataclass
class Trace:
    root: Call
    ops: list[Op] = field(default_factory=list)
    # For each tensor: the op that made it, and the last that read or looked at it.
    makers: dict[int, int] = field(default_factory=dict)
    last_reads: dict[int, int] = field(default_factory=dict)
    last_looks: dict[int, int] = field(default_factory=dict)
    # For each tensor with a gradient that an `autograd.Function` made without torch: where that was.
    strays: dict[int, int] = field(default_factory=dict)
    # The spans of ops that no cut may be in, beyond those.
    bonds: list[tuple[int, int]] = field(default_factory=list)
    # In the batch's tensors.
    elements: int = 1
    loss: float = 0.0
    # The parameters that its gradient gets to.
    reached: set[str] = field(default_factory=set)
    # What it left changed, with the new values.
    state: dict[Entry, Any] = field(default_factory=dict)
    checkpoints: bool = False
    is_narrow: bool = False
    escapes: bool = False
    draws_in_python: bool = False


def _checkpointed_region() -> FrameType | None:
    """The outermost call of `checkpoint` that is under way."""
    region, frame = None, sys._getframe().f_back
    while frame:
        code = frame.f_code
        if code.co_filename == torch.utils.checkpoint.__file__ and "function" in code.co_varnames:
            region = frame
        frame = frame.f_back
    return region


def _share_memory(one: Tensor, other: Tensor) -> bool:
    is_dense = all(x.layout is torch.strided and not x.is_nested for x in (one, other))
    return is_dense and one.untyped_storage() is other.untyped_storage()


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


class _Watcher(TorchFunctionMode):
    def __init__(self, weights: Weights, device: torch.device, buffers: dict[int, Tensor]) -> None:
        super().__init__()
        self.weights, self.device, self.buffers = weights, device, buffers
        self.names = {id(parameter): name for name, parameter in weights.parameters.items()}
        self.anchor = torch.zeros((), requires_grad=True)
        self.trace = Trace(Call("", 0, False))
        self.calls = [self.trace.root]
        self.numbers: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.count = 0
        # The parameter whose memory a tensor has, by the tensor's number.
        self.aliases: dict[int, str] = {}
        self.constants: set[int] = set()
        # For a view, all the tensors that have its memory. For each write to one, its op and those.
        self.families: dict[int, list[int]] = {}
        self.mutations: list[tuple[int, list[int]]] = []
        # Each use of a trained parameter, with its node.
        self.uses: list[tuple[str, Any]] = []
        self.busy_region: FrameType | None = None
        self.last_inside_function = 0
        self.saved_bytes = 0

    def number(self, tensor: Tensor) -> tuple[int, bool]:
        """Also whether it is new."""
        known = self.numbers.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1], False
        self.count += 1
        self.numbers[id(tensor)] = (weakref.ref(tensor), self.count)
        return self.count, True

    def loaded(self, tensor: Tensor) -> Tensor:
        name = self.names.get(id(tensor))
        if name is None or type(tensor) not in PLAIN_TYPES:
            return self.buffers.get(id(tensor), tensor)
        copy = self.weights.read(name).to(self.device, self.weights.dtype(name), copy=True)
        if name in self.weights.trained and tensor.requires_grad:
            # A leaf would stay in the graph, and with it the whole model.
            self.uses.append((name, copy.add_(self.anchor).grad_fn))
        self.aliases[self.number(copy)[0]] = name
        return copy

    def look(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        subject = args[0]
        if id(subject) not in self.names and id(subject) not in self.buffers:
            self.trace.last_looks[self.number(subject)[0]] = len(self.trace.ops)
        elif name == "dtype" and id(subject) in self.names:
            return self.weights.dtype(self.names[id(subject)])
        elif name in _PLACES:
            subject = torch.empty(0, device=self.device)
        return func(subject, *args[1:], **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, trace = kwargs or {}, self.trace
        if func is SET_GRAD:
            return func(*args, **kwargs)
        op = Op(
            site_of(sys._getframe(1)), _name_of(func), self.calls[-1].name, [], [], (None, None)
        )
        if op.name in _LOOKS and args and isinstance(args[0], Tensor):
            result = self.look(func, op.name, args, kwargs)
            trace.ops.append(op)
            return result

        args, kwargs = map_tensors(self.loaded, (tuple(args), kwargs))
        inputs = list(tensors_in((args, kwargs)))
        for tensor in inputs:
            number, is_new = self.number(tensor)
            op.reads.append(number)
            trace.last_reads[number] = trace.last_looks[number] = len(trace.ops)
            if is_new and tensor.grad_fn:
                trace.strays[number] = self.last_inside_function
        aliased = [
            (t, self.aliases[n]) for t, n in zip(inputs, op.reads, strict=True) if n in self.aliases
        ]
        versions, self.saved_bytes = [tensor._version for tensor, _ in aliased], 0
        self.note_arguments(op, func, args, kwargs)
        family = self.families.get(op.reads[0]) if inputs and not inputs[0].is_inference() else None
        own_version = inputs[0]._version if family else None
        started = self.now()
        result = func(*args, **kwargs)
        op.seconds, op.saved_bytes = self.now() - started, self.saved_bytes
        for (tensor, name), version in zip(aliased, versions, strict=True):
            op.parameters.append(name)
            if tensor._version != version or func == _SET_DATA and tensor is args[0]:
                raise Unsupported(f"{op} changes the parameter `{name}` in the forward pass")
        self.note_result(op, func, inputs, aliased, result)
        if family and inputs[0]._version != own_version:
            self.mutations.append((len(trace.ops), family))
        is_one = isinstance(result, Tensor) and op.shapes[1] is not None and result.numel() == 1
        if is_one and func in REDUCTIONS and not (op.name in EXTREMES and len(inputs) > 1):
            op.items = count_of(func, args, kwargs) or inputs[0].numel()
        trace.ops.append(op)
        return result

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def note_arguments(self, op: Op, func: Any, args: Any, kwargs: Any) -> None:
        if func in ARITHMETIC and len(args) == 2 and are_numbers(args):
            op.operands = [float(x.detach() if isinstance(x, Tensor) else x) for x in args]
        if func in QUOTIENTS and len(args) == 2 and isinstance(args[1], int | float):
            op.divisor = args[1]
        op.is_constant = bool(op.reads) and all(
            n in self.aliases or n in self.constants for n in op.reads
        )
        if func is Tensor.register_hook:
            # The hook must get the gradient from the tensor's earlier readers too.
            readers = (at for at, each in enumerate(self.trace.ops) if op.reads[0] in each.reads)
            self.trace.bonds.append((next(readers, len(self.trace.ops)), len(self.trace.ops)))
        op.uses_batch_statistics = func is torch.nn.functional.batch_norm and kwargs["training"]
        if not torch._C._is_fwd_grad_enabled():
            self.last_inside_function = len(self.trace.ops)

    def note_result(
        self,
        op: Op,
        func: Any,
        inputs: list[Tensor],
        aliased: list[tuple[Tensor, str]],
        result: Any,
    ) -> None:
        outputs = list(tensors_in(result))
        for tensor in outputs:
            number, is_new = self.number(tensor)
            op.writes.append(number)
            if is_new:
                self.trace.makers[number] = len(self.trace.ops)
                for parameter, name in aliased:
                    if _share_memory(parameter, tensor):
                        self.aliases[number] = name
                if op.is_constant:
                    self.constants.add(number)
                if inputs and _share_memory(inputs[0], tensor):
                    self.families[number] = self.families.setdefault(op.reads[0], [op.reads[0]])
                    self.families[number].append(number)
        first = [
            None if not some or some[0].is_nested else tuple(some[0].shape)
            for some in (inputs, outputs)
        ]
        op.shapes = (first[0], first[1])
        op.decision = result if func is Tensor.__bool__ else None
        if not outputs:
            return
        self.busy_region = _checkpointed_region()
        self.trace.checkpoints |= self.busy_region is not None
        tensor = outputs[0]
        self.trace.is_narrow |= tensor.dtype in (torch.float16, torch.bfloat16)
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if tensor.is_floating_point() and is_dense and "empty" not in op.name:
            op.size = torch.linalg.vector_norm(tensor.detach(), 1).item()
        op.node = tensor.grad_fn
        if op.node or self.busy_region:
            is_trained = any(name in self.weights.trained for name in op.parameters)
            op.seconds *= 2 + is_trained + (self.busy_region is not None)

    def count_saved(self, tensor: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            known = self.numbers.get(id(tensor._base if tensor._is_view() else tensor))
            if not (known and known[1] in self.aliases):
                self.saved_bytes += tensor.numel() * tensor.element_size()

    def call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A cut must not come after a checkpointed region has computed, or inside a custom function.
        region = _checkpointed_region()
        may_cut = region is not self.busy_region if region else torch._C._is_fwd_grad_enabled()
        call, drawn = Call(name, len(self.trace.ops), may_cut), randomness.python_state()
        self.calls[-1].children.append(call)
        self.calls.append(call)
        try:
            result = forward(*args, **kwargs)
        finally:
            call.end = len(self.trace.ops)
            self.calls.pop()
        with torch._C.DisableTorchFunction():
            tape = Tape(self.device, {}, {})
            try:
                tape.encode(result)
            except Unwritable:
                call.may_skip = False
            for _, tensor, _ in tape.alive():
                number, is_new = self.number(tensor)
                call.outputs.append(number)
                if is_new:
                    self.trace.makers[number] = max(call.first, call.end - 1)
                self.trace.last_looks[number] = max(
                    self.trace.last_looks.get(number, 0), call.end - 1
                )
        call.may_skip &= drawn == randomness.python_state()
        return result

    def finish(self, loss: Tensor) -> Trace:
        trace, number = self.trace, self.number(loss)[0]
        trace.loss, trace.root.end = loss.item(), len(trace.ops)
        trace.last_reads[number] = trace.last_looks[number] = len(trace.ops)
        # Views cross a cut as separate copies, so a write to one would not show in another.
        for at, family in self.mutations:
            made = sorted(
                trace.makers.get(n, -1) for n in family if trace.last_reads.get(n, -1) >= at
            )
            trace.bonds += [(second, at) for second in made[1:2]]
        reached, pending = set(), [loss.grad_fn]
        while pending:
            node = pending.pop()
            if node is not None and node not in reached:
                reached.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        for op in trace.ops:
            op.trains, op.node = op.node in reached, None
        trace.reached = {name for name, node in self.uses if node in reached}
        return trace


def _refuse_unpacking(_: None) -> Tensor:
    raise Unsupported("the model differentiates inside its forward pass, which cannot be cut")


class Surveyor:
    """Runs a model several times, and at the end leaves it as it was."""

    def __init__(
        self, weights: Weights, device: torch.device, autocast: torch.dtype | None
    ) -> None:
        self.weights, self.device, self.autocast = weights, device, autocast
        self.draws = False
        self._watcher: _Watcher
        self._snapshot: Snapshot
        # Copies of the buffers and other tensors of the model, by their ids.
        self._buffers: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        untouched = Snapshot(self.weights.model)
        try:
            for name, module in untouched.modules.items():
                if name:
                    watched = functools.partial(self._call, name, module.forward)
                    vars(module)["forward"] = functools.update_wrapper(watched, module.forward)
            self._snapshot = Snapshot(self.weights.model)
            with randomness.preserved(), torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            untouched.restore()

    def _call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._watcher.call(name, forward, *args, **kwargs)

    def run(self, arguments: Arguments, *, goes_on: bool = False) -> Trace:
        """Unless it `goes_on` from the run before, it starts from the model's own state."""
        model, device = self.weights.model, self.device
        if not goes_on:
            self._snapshot.restore()
            self._buffers = {
                id(tensor): self._snapshot.placed(entry, device, copy=True).detach()
                for entry, tensor in self._snapshot.tensors.items()
            }
        args, kwargs = map_tensors(lambda x: self.weights.as_input(x, device), arguments)
        watcher = self._watcher = _Watcher(self.weights, device, self._buffers)
        randomness.begin(device, 0, [])
        before = (randomness.torch_states(device), randomness.python_state())
        with (
            torch.autograd.graph.saved_tensors_hooks(watcher.count_saved, _refuse_unpacking),
            torch.autocast(device.type, self.autocast, enabled=self.autocast is not None),
            randomness.Steady() if self.draws else contextlib.nullcontext(),
            watcher,
        ):
            output = model(*args, **kwargs)
        self.draws |= before != (randomness.torch_states(device), randomness.python_state())
        trace = watcher.finish(loss_in(output))
        trace.draws_in_python = before[1] != randomness.python_state()
        trace.state, trace.elements = self._state(), elements_in(arguments)
        watcher.busy_region = None
        return trace

    def has_left_tensors(self) -> bool:
        """Whether something outside the model still holds a tensor that the last run made."""
        self._snapshot.restore()
        made = [ref for ref, n in self._watcher.numbers.values() if n in self._watcher.trace.makers]
        if any(ref() is not None for ref in made):
            gc.collect()
        return any(ref() is not None for ref in made)

    def _state(self) -> dict[Entry, Any]:
        state: dict[Entry, Any] = {}
        for entry, tensor in self._snapshot.tensors.items():
            # A write counts even if it changes nothing yet. Batch norm's leaves the version alone.
            copy = self._buffers[id(tensor)]
            if copy._version or not are_same(copy.to_dense(), tensor.to_dense()):
                state[entry] = copy
        for name, key in self._snapshot.changes():
            state[name, key] = getattr(self._snapshot.owners[name], key, None)
        return {
            entry: map_tensors(lambda x: x.detach().clone(), value)
            for entry, value in state.items()
        }
