"""The runtime's trainer, from the ranks' meeting to its end, and single jobs on it."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import ranks
from ._native import Memory, Trainer
from .cut import Cuts
from .errors import Unsupported
from .job import TABLES, Job, Trouble
from .loss import Mode
from .optimizer import Groups, Rule
from .section import Section
from .settings import Layout
from .tensors import DTYPE_NAMES, DTYPES, as_bytes, elements_in, from_bytes, wrap
from .twin import Entry, Snapshot
from .weights import TRAINED_TYPES, Weights, put

# Sections whose calls take less than this on average, with their gradients, run one at a time.
BRIEF_SECONDS = 60e-6


@dataclass
class Outcome:
    loss: float
    gradient_norm: float | None
    # The one that counts most, of any rank.
    trouble: Trouble | None
    sketch: dict[str, Tensor]


class Engine:
    """It is also the sections' host."""

    cuts: Cuts
    job: Job

    def __init__(
        self,
        weights: Weights,
        groups: Groups,
        layout: Layout,
        cuts: int | None,
        clip_norm: float | None,
    ) -> None:
        self.weights, self.groups, self.clip_norm = weights, groups, clip_norm
        # Until the first batch has shown where to cut, this trainer only lets the ranks talk.
        self.trainer = Trainer.meeting(layout.for_meeting())
        try:
            self.rank, self.ranks = self.trainer.rank, len(self.trainer.gather(""))
            self.layout = layout.resolved(self.ranks, cuts)
            if self.ranks > 1:
                ranks.level(self.trainer, [*weights.model.parameters(), *weights.model.buffers()])
        except BaseException:
            self.trainer.close()
            raise
        self.postpones, self.scales_loss = layout.postpones, False
        self.has_started = self.is_closed = False
        self.steps = 0
        self.snapshot = Snapshot(weights.model)
        # The buffers and attributes that steps have changed.
        self.kept: set[Entry] = set()
        self._buffer_versions: list[int] = []
        self._rules: list[tuple[list[str], Rule]] = []
        self._threads = torch.get_num_threads()
        # The folder that the trainer is to resume from when it starts.
        self.resumes_from: str | os.PathLike[str] | None = None
        # The folder and step of the last save or resume, and the parameters' stamp then.
        self.stored: tuple[Path, int, object] | None = None

    @property
    def device(self) -> torch.device:
        """Where a survey runs."""
        if self.layout.device == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    @property
    def hides_weights(self) -> bool:
        """Whether the trainer has weights that the model does not: other ranks', or masters."""
        return self.ranks > 1 or self.weights.narrow is not None

    def start(self, cuts: Cuts, scales_loss: bool) -> None:
        weights, self.cuts, self.scales_loss = self.weights, cuts, scales_loss

        def fill(name: str, memory: Memory) -> None:
            wrap(memory, torch.float32, weights.trained[name].shape).copy_(weights.read(name))

        def describe(name: str) -> tuple[str, str, list[int]]:
            return name, TRAINED_TYPES[weights.dtype(name)], list(weights.trained[name].shape)

        if weights.checkpoint and self.is_edited():
            raise Unsupported(
                "the model has been edited since `resume`, and the first step would undo that; "
                "edit it after a step or an evaluation"
            )
        if not weights.checkpoint and (
            self.is_edited() or not Path(self.resumes_from or "").exists()
        ):
            self.resumes_from = None
        holdings = [[describe(n) for n in held if n in weights.trained] for held in cuts.holdings]
        self.trainer.close()
        try:
            rule = self.groups.read()[0][1]
            self.trainer = Trainer(
                holdings,
                lambda *place: Section(self, *place),
                fill,
                self.layout,
                rule,
                self.clip_norm,
                scales_loss,
            )
            if self.resumes_from is not None:
                self.trainer.resume(self.resumes_from)
        except BaseException:
            self.stop()
            raise
        self.has_started, self._rules = True, []

    def note_stored(self, folder: str | os.PathLike[str]) -> None:
        stamp = self.weights.stamp(self.weights.parameters)
        self.stored = (Path(folder).resolve(), self.steps, stamp)

    def is_edited(self) -> bool:
        """Whether the caller has changed a weight since the last save or resume."""
        return bool(self.stored and self.stored[2] != self.weights.stamp(self.weights.parameters))

    def stop(self) -> None:
        """Goes back to before the start. That is only for a trainer that has taken no step."""
        self.trainer.close()
        self.has_started = False
        self.trainer = Trainer.meeting(self.layout.for_meeting())

    def refresh(self) -> bool:
        """Takes over what the caller has done to the model. Returns whether a module has changed."""
        self.weights.take_edits()
        for device in self.weights.gpus() if self.layout.device == "cuda" else ():
            torch.cuda.current_stream(device).synchronize()
        is_stale, is_current = self.weights.forget_stale_copies(), self.snapshot.is_current()
        if is_current and not is_stale and self.snapshot.versions() == self._buffer_versions:
            return False
        now = dict(self.weights.model.named_parameters())
        for name in now.keys() | self.weights.parameters.keys():
            if now.get(name) is not self.weights.parameters.get(name):
                raise Unsupported(f"the parameter `{name}` has been added, removed or replaced")
        self.snapshot = Snapshot(self.weights.model)
        self._buffer_versions = self.snapshot.versions()
        return not is_current

    def forget_twins(self) -> None:
        self.snapshot = Snapshot(self.weights.model)

    def run(self, job: Job, fingerprint: int) -> Outcome:
        self.job, rows = job, [fingerprint] * len(job.pieces)
        seconds, elements = job.findings.pace
        is_brief = seconds * elements_in(job.pieces[0]) / elements < BRIEF_SECONDS
        self.trainer.take_turns(is_brief and self.layout.device == "cpu")
        if job.trains:
            rules = self.groups.read()
            if rules != self._rules:
                self.trainer.set_groups(rules)
                self._rules = rules
            loss, norm, is_called_off = self.trainer.step(rows, job.interrupt)
            self.steps += not is_called_off
        else:
            loss, norm = self.trainer.evaluate(rows, job.interrupt), None
            is_called_off = math.isnan(loss)
        is_counting = job.mode is Mode.TOTALS and job.expected is None
        has_news = job.is_check or is_counting or job.findings.kept or self.layout.replicas != 1
        if self.ranks > 1 and (is_called_off or has_news):
            self._share(job)
        trouble = min(job.troubles, default=None) if is_called_off else None
        return Outcome(loss, norm, trouble, job.gradient_sketch())

    def _share(self, job: Job) -> None:
        """Gives the job what it would have, if all its sections were in this process."""
        troubles = [(int(each.cause), *astuple(each)[1:]) for each in job.troubles]
        state = {
            section: {entry: _packed(value) for entry, value in own.items()}
            for section, own in job.state.items()
        }
        own = (troubles, [getattr(job, name) for name in TABLES], job.agreed, state)
        job.troubles, job.agreed = [], {}
        for rank, told in enumerate(ranks.share(self.trainer, own)):
            troubles, tables, agreed, state = told
            job.troubles += [replace(Trouble(*each), rank=rank) for each in troubles]
            for name, table in zip(TABLES, tables, strict=True):
                getattr(job, name).update(table)
            for key, (value, piece) in agreed.items():
                first, other = job.agreed.setdefault(key, (value, piece))
                if first != value:
                    job.disagreements[key[1]] = (piece, other)
            for section, changed in state.items():
                job.state[section] = {entry: _unpacked(x) for entry, x in changed.items()}

    def keep_state(self, state: dict[int, dict[Entry, Any]]) -> None:
        """Gives the model what the sections have changed of its buffers and attributes."""
        for _, own in sorted(state.items()):
            for (name, key), value in own.items():
                owner = self.snapshot.owners[name]
                old = getattr(owner, key, None)
                self.kept.add((name, key))
                if isinstance(old, Tensor) and isinstance(value, Tensor):
                    is_alike = (old.shape, old.dtype) == (value.shape, value.dtype)
                    if is_alike and key not in vars(owner):
                        old.copy_(value)
                        continue
                    value = value.to(old.device)
                setattr(owner, key, value)

    def from_first(self, work: Callable[[], Any]) -> Any:
        """What rank 0's work on the whole model returns."""
        if self.ranks == 1:
            return work()

        def with_fetching(fetch: Callable[[str], Tensor]) -> Any:
            self.weights.fetch = fetch
            try:
                return work()
            finally:
                self.weights.fetch = None

        def weight(name: str | None) -> Tensor | None:
            return self.trained_weights([name] if name else []).get(name or "")

        return ranks.from_first(self.trainer, with_fetching, weight)

    def trained_weights(self, names: list[str]) -> dict[str, Tensor]:
        """Copies in float32, from any masters. Every rank must call it."""
        memories = self.trainer.weights(set(names))
        return {n: wrap(memories[n], torch.float32, self.weights.trained[n].shape) for n in names}

    def close(self, *, gathers: bool = False) -> None:
        """If it `gathers`, the model gets its whole weights back, in the types that it came with."""
        if self.is_closed:
            return
        self.is_closed, weights = True, self.weights
        try:
            if self.layout.trace is not None and self.has_started and self.rank == 0:
                Path(self.layout.trace).write_bytes(self.trainer.trace())
            if gathers and self.has_started:
                self.give_back()
        finally:
            self.trainer.close()
            weights.forget_copies()
            torch.set_num_threads(self._threads)

    def give_back(self) -> None:
        weights = self.weights
        # One that came on `meta` may be too large for a rank.
        names = [
            n for n in weights.trained if self.ranks == 1 or weights.origins[n][1].type != "meta"
        ]
        try:
            values = self.trained_weights(names) if self.hides_weights else {}
        except (RuntimeError, ValueError, FloatingPointError) as cause:
            warnings.warn(f"the model has only this process's weights: {cause}", stacklevel=4)
            return
        for name in names:
            dtype, device = weights.origins[name]
            value = values.pop(name) if self.hides_weights else weights.read(name)
            put(weights.trained[name], value.to("cpu" if device.type == "meta" else device, dtype))
            weights.remote.discard(name)


def _packed(value: Any) -> Any:
    if isinstance(value, Tensor):
        return bytes(as_bytes(value)), DTYPE_NAMES[value.dtype], tuple(value.shape)
    return value


def _unpacked(value: Any) -> Any:
    return from_bytes(value[0], DTYPES[value[1]], value[2]) if isinstance(value, tuple) else value
