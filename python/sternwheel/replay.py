"""One microbatch's forward pass at one section.

Every section calls the model's own `forward` from the top. Before its cut nothing is computed: blocks and
torch's calls are answered from the tape of the sections before. At its end an exception stops the pass,
and the tape goes on with the tensors that are still needed.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .cut import Cuts
from .job import Cause, Job, Stop, Trouble
from .loss import Mode, Terms
from .sites import SET_GRAD, site_of
from .tape import LIVE, Tape, Unwritable

_DECIDE = Tensor.__bool__
# These pad to the longest sample that they are given.
_PADDERS = frozenset({torch._pad_packed_sequence, torch._C._nn.pad_sequence})
_BATCH_NORM = torch.nn.functional.batch_norm


class Replay(TorchFunctionMode):
    def __init__(self, job: Job, piece: int, section: int, cuts: Cuts, tape: Tape) -> None:
        super().__init__()
        self.job, self.piece, self.section, self.cuts, self.tape = job, piece, section, cuts, tape
        self.findings = job.findings
        self.end = cuts.starts[section] if section < len(cuts.starts) else None
        totals = job.totals if job.mode is Mode.TOTALS else None
        self.terms = Terms(section, job.findings, totals, job.shares[piece], self)
        self.is_replaying, self.is_taping = section > 0, self.end is not None
        self.answered = 0
        # The entries up to the last that returned a tensor.
        self.computed = 0
        self.is_in_block = False
        self.calls: Counter[str] = Counter()
        self.agreements: Counter[int] = Counter()
        # Each tensor that was received, and the memory that it is yet to be filled from.
        self.received: list[tuple[Tensor, Tensor]] = []
        # The tensors that are there before the pass, each with its version.
        self.given: list[tuple[Tensor, int]] = []
        # What goes to the next section, by number, once the pass has ended.
        self.sent: list[tuple[int, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is SET_GRAD:
            return func(*args)
        site, findings, kwargs = site_of(sys._getframe(1)), self.findings, kwargs or {}
        if self.is_replaying:
            return self.answer(site, func, args, kwargs)
        if self.job.troubles:
            raise Stop
        if site not in findings.sites:
            self.visit(site)
        if site in findings.reductions:
            result = self.terms.reduce(site, func, args, kwargs)
        elif self.terms.kinds or site in findings.operands:
            result = self.terms.follow(site, func, args, kwargs)
        else:
            may_mix = func is _BATCH_NORM and kwargs["training"] and site not in findings.harmless
            if may_mix and self.job.is_exact:
                self.meet(site, self.piece)
            result = func(*args, **kwargs)
        if func is _DECIDE:
            self.agree(site, result)
        elif func in _PADDERS:
            padded = result if isinstance(result, Tensor) else result[0]
            self.agree(site, round(padded.numel() / self.job.shares[self.piece]))
        if self.is_taping:
            try:
                self.tape.entries.append((site, self.tape.encode(result)))
            except Unwritable:
                self.tape.entries.append(
                    (site, None if func is Tensor.register_hook else (LIVE, 0))
                )
        return result

    def meet(self, site: int, other: int) -> None:
        """Calls the job off, so that this microbatch can be checked beside another."""
        if not self.job.is_check and not {self.piece, other} <= self.job.trusted:
            raise Stop(Trouble(Cause.NEW_WAY, self.piece, details=(site, other)))

    def visit(self, site: int) -> None:
        if site not in self.findings.sites:
            self.meet(site, self.piece)
            self.findings.sites.add(site)

    def agree(self, site: int, value: float) -> None:
        """The whole batch would have one value here. Microbatches that differ need a check."""
        if self.job.is_exact and site not in self.findings.harmless:
            key = (self.section, site, self.agreements[site])
            self.agreements[site] += 1
            first, other = self.job.agreed.setdefault(key, (value, self.piece))
            if first != value:
                self.meet(site, other)

    def answer(self, site: int, func: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        entries = self.tape.entries
        if self.answered == len(entries) or entries[self.answered][0] != site:
            text = "the forward pass took another way when a later section ran it again"
            raise Stop(Trouble(Cause.SHORTCUT, self.piece, text))
        code = entries[self.answered][1]
        self.answered += 1
        if self.received and self.answered == self.computed:
            self.fill_outside_functions()
        return func(*args, **kwargs) if code == (LIVE, 0) else self.tape.decode(code)

    def fill_outside_functions(self) -> None:
        """Gives the received tensors their gradients as soon as no custom function is under way.

        One that is being replayed would cut them off again, and a reentrant checkpoint that comes next must
        find them. Torch has no hook between two such functions, so Python's profiler stands in for one.
        """
        if torch._C._is_fwd_grad_enabled():
            return self.fill()
        earlier = sys.getprofile()

        def watch(*_: object) -> None:
            if torch._C._is_fwd_grad_enabled():
                sys.setprofile(earlier if callable(earlier) else None)
                self.fill()

        sys.setprofile(watch)

    def fill(self) -> None:
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            for tensor, memory in self.received:
                (tensor.detach_() if tensor.requires_grad else tensor).copy_(memory)
        self.received.clear()

    def block(
        self, name: str, site: int, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if self.is_in_block:
            return forward(*args, **kwargs)
        position = self.cuts.positions.get((name, self.calls[name]), -1)
        self.calls[name] += 1
        is_opaque = self.job.takes_shortcuts and name not in self.findings.leaky
        with torch._C.DisableTorchFunction():
            if self.is_replaying and self.answered == len(self.tape.entries):
                self.is_replaying = False
                self.fill()
            if self.is_replaying and is_opaque:
                return self.answer(site)
            if not self.is_replaying and self.end is not None and position >= self.end:
                self.hand_over(self.end)
                raise Stop
        was_taping, self.is_in_block = self.is_taping, True
        self.is_taping = was_taping and not is_opaque
        try:
            result = forward(*args, **kwargs)
        finally:
            self.is_taping, self.is_in_block = was_taping, False
        if was_taping and is_opaque:
            with torch._C.DisableTorchFunction():
                try:
                    self.tape.entries.append((site, self.tape.encode(result)))
                except Unwritable as kind:
                    text = f"`{name}` returned a {kind}"
                    raise Stop(Trouble(Cause.SHORTCUT, self.piece, text)) from None
        return result

    def hand_over(self, position: int) -> None:
        """Picks the tensors that are read from this position on."""
        last_reads = self.findings.last_reads if self.job.takes_shortcuts else {}
        for number, tensor, origin in self.tape.alive():
            if number < len(self.given):
                is_needed = tensor._version != self.given[number][1] or tensor.requires_grad
            else:
                is_needed = origin is None or last_reads.get(origin, position) >= position
            if is_needed:
                self.sent.append((number, tensor))
        self.end = None
