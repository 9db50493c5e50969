"""A section's passes, which the runtime calls on its stage's thread.

No exception gets to the runtime, which would end the job for good. It becomes the job's trouble, and the
step is abandoned with every weight as it was.
"""

import contextlib
import functools
import marshal
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward

from . import randomness
from ._native import Memory
from .cut import Cuts
from .dense import WORTHWHILE_ELEMENTS, DenseWeight, Product, Products
from .errors import Unsupported
from .job import Cause, Job, Stop, Trouble
from .loss import Kind, Mode, are_alike, is_uneven, loss_in
from .replay import Replay
from .sites import number_for
from .tape import Tape
from .tensors import (
    DTYPE_NAMES,
    DTYPES,
    Absent,
    Missing,
    are_same,
    checksum,
    is_storable,
    map_tensors,
    tensors_in,
    wrap,
)
from .twin import Snapshot, make_twin
from .weights import Weights

# About how many elements of each gradient a check compares.
SKETCH_ELEMENTS = 128


class Host(Protocol):
    """What the sections of a process share."""

    weights: Weights
    cuts: Cuts
    job: Job
    # Replaced whenever the model has changed.
    snapshot: Snapshot
    ranks: int
    postpones: bool
    scales_loss: bool


@dataclass(slots=True)
class Reply:
    """An empty note says that the job is called off."""

    note: bytes = b""
    sizes: list[int] = field(default_factory=list)
    abandons: bool = False
    added: list[int] = field(default_factory=list)
    loss: float = 0.0
    count: float = 0.0


@dataclass(slots=True)
class _Stash:
    # What was sent, or else the loss with its weight.
    ends: list[Tensor]
    weight: float
    # What was received. Those that need a gradient get it here.
    leaves: list[Tensor]
    products: list[Product] = field(default_factory=list)


class Section:
    def __init__(
        self,
        host: Host,
        index: int,
        stage: int,
        replica: int,
        threads: int,
        gpu: int | None,
        stream: int | None,
    ) -> None:
        self.host, self.index, self.stage, self.replica = host, index, stage, replica
        self.is_last = index == len(host.cuts.starts)
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        # Torch sets a thread up on first use, which would undo the count.
        torch.get_num_threads()
        torch.set_num_threads(threads)
        # The backward pass stays on this thread, and so on its stream.
        torch.autograd.set_multithreading_enabled(False)
        if gpu is not None and stream is not None:
            torch.cuda.set_device(gpu)
            torch.cuda.set_stream(torch.cuda.ExternalStream(stream, gpu))
        self.trained = [name for name in host.cuts.holdings[index] if name in host.weights.trained]
        # Those that the model's own parameters are pointed at.
        earlier = {name for held in host.cuts.holdings[:index] for name in held}
        self.lends = set(self.trained) - earlier if replica == 0 or host.ranks > 1 else set()
        self.leaves: dict[str, nn.Parameter] = {}
        self.accumulators: dict[int, Tensor] = {}
        # The versions of the accumulators that have got nothing yet in this job.
        self.untouched: dict[int, int] = {}
        self.products = Products()
        self.job: Job | None = None
        self.snapshot: Snapshot | None = None
        self.twins: dict[str, Any] = {}
        # Of new twins, until their first pass has shown what it changes.
        self.untried: Snapshot | None = None
        self.named: dict[str, Tensor] = {}
        self.names: dict[int, str] = {}
        self.replay: Replay | None = None
        self.stashes: dict[int, _Stash] = {}
        self.outgoing: list[Tensor] = []

    def _bind(self, at: int, weight: Memory, accumulator: Memory) -> None:
        name, weights = self.trained[at], self.host.weights
        shape = weights.trained[name].shape
        value, total = (
            wrap(weight, weights.dtype(name), shape),
            wrap(accumulator, torch.float32, shape),
        )
        if name not in self.leaves:
            pays = self.host.postpones or value.numel() >= WORTHWHILE_ELEMENTS
            kind = DenseWeight if pays and len(shape) == 2 else nn.Parameter
            self.leaves[name] = Tensor._make_subclass(kind, value, True)
            self.leaves[name].grad_dtype = torch.float32
            vars(self.leaves[name]).update(vars(weights.trained[name]))
        leaf = self.leaves[name]
        leaf.data, leaf.grad, self.accumulators[at] = value, total, total
        if isinstance(leaf, DenseWeight):
            leaf.products, leaf.accumulator = self.products, total
        if name in self.lends:
            weights.lend(name, value.detach())

    def _begin(self, job: Job) -> None:
        """Takes over what the caller has done to the model since the last job."""
        weights, self.job = self.host.weights, job
        self.stashes.clear()
        for name, leaf in self.leaves.items():
            if leaf.requires_grad != weights.trained[name].requires_grad:
                leaf.requires_grad_(not leaf.requires_grad)
            if name not in self.lends and name in weights.lent:
                leaf.detach().copy_(weights.lent[name][0])
        self.untouched = {at: total._version for at, total in self.accumulators.items()}
        is_new = self.snapshot is not self.host.snapshot
        if is_new or job.findings.changed:
            self._make_twin(job)
        if is_new or self.untried:
            self.untried = Snapshot(self.twins[""])

    def _make_twin(self, job: Job) -> None:
        weights, held = self.host.weights, set(self.host.cuts.holdings[self.index])
        self.snapshot, self.named, replacements = self.host.snapshot, {}, {}
        for name, parameter in weights.parameters.items():
            tensor: Tensor | None = self.leaves.get(name)
            if tensor is None and name in held:
                tensor = weights.frozen(name, self.device)
            elif tensor is None:
                tensor = Absent.of(parameter.shape, weights.dtype(name), self.device)
                tensor.stands_for, tensor.requires_grad = name, parameter.requires_grad
            self.named[name] = replacements[id(parameter)] = tensor
        for entry, tensor in self.snapshot.tensors.items():
            if id(tensor) not in replacements:
                copy = self.snapshot.placed(entry, self.device, copy=entry in job.findings.changed)
                self.named[".".join(entry)] = replacements[id(tensor)] = copy
        self.names = {id(tensor): name for name, tensor in self.named.items()}
        self.twins = make_twin(self.snapshot, replacements, job.findings.changed)
        for name in self.host.cuts.blocks:
            forward = self.twins[name].forward
            block = functools.partial(self._block, name, number_for(name), forward)
            vars(self.twins[name])["forward"] = functools.update_wrapper(block, forward)

    def _block(
        self, name: str, site: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # A checkpoint calls it again in the backward pass.
        if self.replay is None:
            return forward(*args, **kwargs)
        return self.replay.block(name, site, forward, args, kwargs)

    def _guarded(self, piece: int, action: str, work: Callable[[], Reply]) -> Reply:
        job, self.outgoing = self.host.job, []
        try:
            reply = work()
            reply.abandons = job.is_check or bool(job.troubles)
            return reply
        except Stop as stop:
            if stop.trouble:
                job.fail(stop.trouble)
        except Missing as missing:
            if missing.name is None:
                job.fail(Trouble(Cause.SHORTCUT, piece, "a tensor did not get across a cut"))
            else:
                text = (
                    f"stage {self.stage} needs `{missing.name}` for this batch, but the first batch did "
                    "not use it there; start with a batch that does, or name another `cut`"
                )
                job.fail(Trouble(Cause.UNSUPPORTED, piece, text))
        except BaseException as error:  # noqa: BLE001 - the caller's thread raises it
            place = f"in the {action} pass of microbatch {piece} on stage {self.stage}"
            error.add_note(f"Raised {place}.")
            cause = Cause.UNSUPPORTED if isinstance(error, Unsupported) else Cause.ERROR
            job.fail(Trouble(cause, piece, f"{type(error).__name__} {place}: {error}"), error)
        finally:
            self.replay = self.products.postponed = None
        self.outgoing = []
        # An evaluation cannot be abandoned, and says so with its loss.
        return Reply(abandons=True, loss=0.0 if job.trains else math.nan)

    @contextlib.contextmanager
    def _drawing(self, job: Job) -> Iterator[None]:
        is_steady = job.is_check and job.findings.draws
        with randomness.LOCK, randomness.Steady() if is_steady else contextlib.nullcontext():
            yield

    def forward(
        self, piece: int, note: bytes, parts: list[Memory], moved: list[tuple[int, Memory, Memory]]
    ) -> Reply:
        def work() -> Reply:
            job = self.host.job
            for each in moved:
                self._bind(*each)
            if job is not self.job:
                self._begin(job)
            elif job.findings.changed and job.is_exact:
                self._make_twin(job)
            if job.troubles or self.index > 0 and not note:
                raise Stop
            if not (job.findings.draws or job.findings.escapes):
                return self._forward(job, piece, note, parts)
            with self._drawing(job):
                return self._forward(job, piece, note, parts)

        return self._guarded(piece, "forward", work)

    def _forward(self, job: Job, piece: int, note: bytes, parts: list[Memory]) -> Reply:
        tape = Tape(self.device, self.named, self.names)
        replay = Replay(job, piece, self.index, self.host.cuts, tape)
        args, kwargs = map_tensors(
            lambda x: self.host.weights.as_input(x, self.device), job.pieces[piece]
        )
        given = list(tensors_in((args, kwargs)))
        if job.is_exact and job.findings.changed:
            changed = (self.named.get(".".join(entry)) for entry in sorted(job.findings.changed))
            given += [tensor for tensor in changed if tensor is not None]
        for tensor in given:
            tape.forms[tape.add(tensor)] = ((), "", True, -1)
            replay.given.append((tensor, tensor._version))
        leaves, states = self._receive(replay, note, parts) if note else ([], [])
        # The pass may drop them before the tape has come to them.
        received = [tensor for tensor, _ in replay.received]
        if job.findings.draws:
            randomness.begin(self.device, job.seeds[piece], states)

        loss, self.replay = None, replay
        autocast = (
            torch.autocast(self.device.type, job.autocast)
            if job.autocast
            else contextlib.nullcontext()
        )
        try:
            with torch.set_grad_enabled(job.has_gradients), autocast, replay:
                output = self.twins[""](*args, **kwargs)
            loss = loss_in(output)
            replay.fill()
            if not self.is_last:
                replay.hand_over(-1)
        except Stop:
            if replay.end is not None or self.is_last:
                raise
        self.replay = None
        del received
        self._note_effects(job, piece, replay)

        if loss is not None and self.is_last:
            reply, weight = self._weigh(job, piece, replay, loss)
            ends = [loss]
        else:
            reply, weight, ends = (
                self._send(job, replay),
                1.0,
                [tensor for _, tensor in replay.sent],
            )
        if job.trains:
            self.stashes[piece] = _Stash(ends, weight, leaves)
        # The mode and its terms refer to each other, and would keep the graph until a collection.
        vars(replay).clear()
        return reply

    def _receive(
        self, replay: Replay, note: bytes, parts: list[Memory]
    ) -> tuple[list[Tensor], list[bytes]]:
        tape, leaves = replay.tape, []
        tape.entries, tape.forms, listed, states = marshal.loads(note)
        replay.computed = tape.computed()
        for (number, shape, strides, dtype, is_cpu, needs_gradient), part in zip(
            listed, parts, strict=True
        ):
            leaves.append(wrap(part, DTYPES[dtype], shape).requires_grad_(needs_gradient))
            if number < len(replay.given):
                tensor = replay.given[number][0]
            else:
                device = "cpu" if is_cpu else self.device
                tensor = torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=device)
                tape.register(number, tensor)
            replay.received.append((tensor, leaves[-1]))
        return leaves, states

    def _send(self, job: Job, replay: Replay) -> Reply:
        listed = []
        for number, tensor in replay.sent:
            if tensor.layout is not torch.strided or tensor.is_nested:
                raise Unsupported(
                    "a sparse or nested tensor cannot cross a cut; name another `cut`"
                )
            dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
            form = (tuple(tensor.shape), dense.stride(), DTYPE_NAMES[tensor.dtype], tensor.is_cpu)
            listed.append((number, *form, tensor.requires_grad))
            self.outgoing.append(tensor)
        states = randomness.torch_states(self.device) if job.findings.draws else []
        note = marshal.dumps((replay.tape.entries, replay.tape.forms, listed, states))
        return Reply(note, [tensor.nbytes for tensor in self.outgoing])

    def fill(self, parts: list[Memory]) -> None:
        """Copies what the last pass has sent into the buffers of the link."""
        for part, tensor in zip(parts, self.outgoing, strict=True):
            wrap(part, tensor.dtype, tensor.shape).copy_(tensor.detach())
        self.outgoing = []

    def _note_effects(self, job: Job, piece: int, replay: Replay) -> None:
        if job.mode is Mode.TOTALS:
            found = job.records[piece, self.index] = replay.terms.records
            expected = None if job.expected is None else job.expected.get((piece, self.index), {})
            tolerance = 2e-2 if job.findings.is_narrow else 1e-4
            if expected is not None and not are_alike(found, expected, tolerance):
                raise Stop(Trouble(Cause.RECOUNT, piece))
        if self.untried and not job.is_check:
            # What the caller has set may have started a counter, with no new call of torch.
            for entry in sorted(self.untried.changes() - job.findings.changed):
                site = number_for(".".join(entry))
                self.snapshot = self.snapshot if site in job.findings.sites else None
                replay.visit(site)
            self.untried = None
        for name, key in sorted(job.findings.kept):
            value = getattr(self.twins[name], key, None)
            if not is_storable(value):
                continue
            replay.agree(number_for(f"{name} {key}"), checksum(value))
            old = getattr(self.host.snapshot.owners[name], key, None)
            if self.replica == 0 and (piece == 0 or not job.is_exact) and not are_same(value, old):
                job.state.setdefault(self.index, {})[name, key] = map_tensors(Tensor.detach, value)

    def _weigh(self, job: Job, piece: int, replay: Replay, loss: Tensor) -> tuple[Reply, float]:
        """The microbatch's sum and count, and the factor that makes its loss that sum."""
        value, (kind, count) = loss.item(), replay.terms.kind_of(loss)
        weight = count = job.shares[piece] if job.mode >= Mode.TOTALS else count / job.divisor
        if job.mode is Mode.SUM and (kind is Kind.SUM or value == 0):
            weight, count = 1.0, float(piece == 0)
        elif job.mode is Mode.MEAN and kind is not Kind.MEAN and value == 0 and kind != Kind.OTHER:
            weight = count = 0.0
        elif job.mode is Mode.SUM or job.mode is Mode.MEAN and kind is not Kind.MEAN:
            is_sum = kind is Kind.SUM and job.mode is Mode.MEAN
            raise Stop(
                Trouble(Cause.FORM, piece, details=(int(Mode.SUM if is_sum else Mode.TOTALS),))
            )
        if job.trains and not math.isfinite(value) and not self.host.scales_loss:
            raise Stop(
                Trouble(Cause.NOT_FINITE, piece, f"the loss of microbatch {piece} is {value}")
            )
        job.losses[piece], job.counts[piece] = value, count
        if job.mode is Mode.TOTALS and job.expected is not None and is_uneven(job.losses):
            raise Stop(Trouble(Cause.UNEVEN, piece))
        return Reply(loss=value * weight, count=count), weight

    def backward(
        self, piece: int, note: bytes, parts: list[Memory], seed: float, postpones: bool
    ) -> Reply:
        def work() -> Reply:
            job, stash = self.host.job, self.stashes.pop(piece, None)
            if job.troubles or stash is None or not (note or self.is_last):
                raise Stop
            if self.is_last:
                ends = [loss for loss in stash.ends if loss.requires_grad]
                gradients = [torch.full_like(loss, seed * stash.weight) for loss in ends]
            else:
                ends = [stash.ends[at] for at in marshal.loads(note)]
                gradients = [
                    wrap(part, end.dtype, end.shape).to(end.device)
                    for part, end in zip(parts, ends, strict=True)
                ]
            redraws = job.findings.draws and (job.findings.checkpoints or job.is_check)
            if postpones:
                self.stashes[piece] = _Stash([], 0.0, [])
                self.products.postponed = self.stashes[piece].products
            with self._drawing(job) if redraws else contextlib.nullcontext():
                # `torch.autograd.backward` would check the gradients' shapes, which takes a tiny pass's time.
                _engine_run_backward(
                    tuple(ends),
                    tuple(gradients),
                    False,
                    False,
                    (),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )
            found = {at: leaf.grad for at, leaf in enumerate(stash.leaves) if leaf.grad is not None}
            self.outgoing = [gradient.to_dense() for gradient in found.values()]
            sizes = [gradient.nbytes for gradient in self.outgoing]
            return Reply(marshal.dumps(list(found)), sizes, added=self._touched())

        return self._guarded(piece, "backward", work)

    def backward_weights(self, piece: int) -> Reply:
        def work() -> Reply:
            stash = self.stashes.pop(piece, None)
            if self.host.job.troubles or stash is None:
                raise Stop
            for product in stash.products:
                self.products.add(*product)
            return Reply(added=self._touched())

        return self._guarded(piece, "backward", work)

    def _touched(self) -> list[int]:
        """The parameters that have got their first gradient of the job."""
        touched = []
        for at, version in self.untouched.items():
            if self.accumulators[at]._version != version:
                touched.append(at)
            elif self.leaves[self.trained[at]].grad is not self.accumulators[at]:
                raise Unsupported(f"the model has replaced the gradient of `{self.trained[at]}`")
        for at in touched:
            del self.untouched[at]
        if self.host.job.is_check:
            self.host.job.sketches[self.replica, self.index] = {
                self.trained[at]: total.view(-1)[:: total.numel() // SKETCH_ELEMENTS | 1].tolist()
                for at, total in self.accumulators.items()
                if at not in self.untouched
            }
        return touched
