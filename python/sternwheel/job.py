"""One run of some microbatches through the sections, and what comes of it."""

import enum
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .batch import Arguments
from .findings import Findings
from .loss import Key, Mode, Record
from .twin import Entry


class Cause(enum.IntEnum):
    """Why a job was called off. Of several, the first here counts."""

    INTERRUPT = 0
    # The model took a way that has not been checked. What else went wrong may follow from that.
    NEW_WAY = 1
    ERROR = 2
    UNSUPPORTED = 3
    # The replay left out something that was needed.
    SHORTCUT = 4
    # The loss is not of the job's mode.
    FORM = 5
    RECOUNT = 6
    # Under `Mode.TOTALS`, microbatches had different losses.
    UNEVEN = 7
    NOT_FINITE = 8


@dataclass(order=True)
class Trouble:
    cause: int
    piece: int
    text: str = field(default="", compare=False)
    # For a new way: the site, and a microbatch that went another way. For a form: the mode that fits.
    details: tuple[int, ...] = field(default=(), compare=False)
    rank: int = 0


class Stop(BaseException):
    """Ends a section's pass. A model's `except Exception` must not hide it."""

    def __init__(self, trouble: Trouble | None = None) -> None:
        self.trouble = trouble


# The results of a job to which each process adds keys of its own.
TABLES = ("records", "losses", "counts", "sketches")


@dataclass
class Job:
    pieces: list[Arguments]
    # Each one's share of the samples, and the seed of its random numbers.
    shares: list[float]
    seeds: list[int]
    findings: Findings
    mode: Mode
    autocast: torch.dtype | None
    # Whether a backward pass follows, and whether the forward pass acts as if one did.
    trains: bool
    has_gradients: bool
    # Whether every microbatch starts from the state of the model, and must take a checked way.
    is_exact: bool
    takes_shortcuts: bool
    # A check draws nothing, and changes no weight.
    is_check: bool = False
    # The microbatches whose way has been checked in this step.
    trusted: frozenset[int] = frozenset()
    # A power of two near the loss's count, which keeps 16-bit gradients in range until the true count
    # is known.
    divisor: float = 1.0
    # Under `Mode.TOTALS`: the totals so far, and what the pass before found if this one must agree.
    totals: dict[Key, Record] = field(default_factory=dict)
    expected: dict[tuple[int, int], dict[Key, Record]] | None = None

    troubles: list[Trouble] = field(default_factory=list)
    # The exception behind each trouble that this process had one for.
    exceptions: dict[tuple[int, int], BaseException] = field(default_factory=dict)
    # By microbatch and section.
    records: dict[tuple[int, int], dict[Key, Record]] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)
    counts: dict[int, float] = field(default_factory=dict)
    # In a check, by replica and section: some elements of each gradient that there is.
    sketches: dict[tuple[int, int], dict[str, list[float]]] = field(default_factory=dict)
    # What each section has changed of the model's state.
    state: dict[int, dict[Entry, Any]] = field(default_factory=dict)
    # For what must be the same in all microbatches: the first value, and its microbatch.
    agreed: dict[Key, tuple[float, int]] = field(default_factory=dict)
    # By site, two microbatches that differ there and that ran in different processes.
    disagreements: dict[int, tuple[int, int]] = field(default_factory=dict)

    def again(self, **changes: Any) -> "Job":
        """The same work, with nothing come of it yet."""
        results: dict[str, Any] = {name: {} for name in (*TABLES, "agreed", "state", "exceptions")}
        return replace(self, troubles=[], disagreements={}, **results, **changes)

    def fail(self, trouble: Trouble, exception: BaseException | None = None) -> None:
        if exception is not None:
            self.exceptions.setdefault((trouble.cause, trouble.piece), exception)
        self.troubles.append(trouble)

    def interrupt(self, exception: BaseException) -> None:
        self.fail(Trouble(Cause.INTERRUPT, 0), exception)

    def gradient_sketch(self) -> dict[str, torch.Tensor]:
        """Those elements of the whole batch's gradients."""
        sketch: dict[str, torch.Tensor] = {}
        for own in self.sketches.values():
            for name, elements in own.items():
                sketch[name] = sketch.get(name, 0) + torch.tensor(elements, dtype=torch.float64)
        return {name: total / (sum(self.counts.values()) or 1) for name, total in sketch.items()}
