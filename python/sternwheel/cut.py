"""Chooses where sections start, from a survey's times and memory.

A *block* is a call of a module that is not looked into: mostly a member of an outermost list of modules.
Every cut comes before a block.
"""

import bisect
import math
import os
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from .survey import Call, Trace
from .weights import Weights

# Among cuts whose slowest section is at most this much slower than it could be, memory decides.
TIME_MARGIN = 1.03
# Parameters that the survey did not use go to every section, if there are no more than this many.
SPARE_ELEMENTS = 1 << 23

# A block's name, and how often it has been called before.
Block = tuple[str, int]


@dataclass
class Cuts:
    # The modules whose calls are blocks.
    blocks: set[str]
    # Counts the blocks that a cut may come before.
    positions: dict[Block, int]
    # For each section but the first.
    starts: list[int]
    # The parameters of each section.
    holdings: list[list[str]]

    def names(self) -> list[str]:
        by_position = {position: name for (name, _), position in self.positions.items()}
        return [by_position.get(start, "") for start in self.starts]


def blocks_in(call: Call, names: set[str]) -> Iterator[Call]:
    for child in call.children:
        yield from [child] if child.name in names else blocks_in(child, names)


def numbered(calls: list[Call]) -> Iterator[tuple[Block, Call]]:
    seen: Counter[str] = Counter()
    for call in calls:
        yield (call.name, seen[call.name]), call
        seen[call.name] += 1


def _calls_in(call: Call) -> Iterator[Call]:
    for child in call.children:
        yield child
        yield from _calls_in(child)


def _outermost(call: Call, opened: set[str]) -> Iterator[Call]:
    for child in call.children:
        yield from _outermost(child, opened) if child.name in opened else [child]


def _positions(trace: Trace, blocks: set[str]) -> list[tuple[Block, Call]]:
    """The blocks that a cut may come before."""
    spans = [(made, trace.last_reads[number]) for number, made in trace.strays.items()]
    spans += trace.bonds
    return [
        (block, call)
        for block, call in numbered(list(blocks_in(trace.root, blocks)))
        if call.may_cut and not any(made < call.first <= read for made, read in spans)
    ]


def _choose_blocks(model: nn.Module, trace: Trace, sections: int, named: list[Call]) -> set[str]:
    lists = (nn.ModuleList, nn.Sequential)
    members = {m for module in model.modules() if isinstance(module, lists) for m in module}
    opened = {
        name
        for name, module in model.named_modules()
        if module not in members and any(isinstance(inner, lists) for inner in module.modules())
    } - {call.name for call in named}
    for outer in _calls_in(trace.root):
        if any(call is wanted for call in _calls_in(outer) for wanted in named):
            opened.add(outer.name)

    def seconds(call: Call) -> float:
        return sum(op.seconds for op in trace.ops[call.first : call.end])

    def branches(call: Call) -> bool:
        return any(op.decision is not None for op in trace.ops[call.first : call.end])

    while True:
        calls = list(_outermost(trace.root, opened))
        blocks, wholes = {call.name for call in calls}, [call for call in calls if call.children]
        if named or sections == 1:
            return blocks
        # One that takes most of a section's time is cut inside, unless its way depends on the data.
        if len(_positions(trace, blocks)) >= sections:
            limit = 0.75 * seconds(trace.root) / sections
            wholes = [call for call in wholes if seconds(call) > limit and not branches(call)]
        if not wholes:
            return blocks
        opened.add(max(wholes, key=lambda call: (not branches(call), seconds(call))).name)


def _find(model: nn.Module, trace: Trace, name: str) -> Call:
    try:
        model.get_submodule(name)
    except AttributeError:
        raise ValueError(f"cut: the model has no module `{name}`") from None
    for call in _calls_in(trace.root):
        if f"{call.name}.".startswith(f"{name}."):
            return call
    raise ValueError(f"cut: the forward pass does not call `{name}`")


def _least_largest(
    count: int, sections: int, cost: Callable[[int, int, int], float]
) -> tuple[float, list[int]]:
    """Divides stretches among sections so that the largest `cost(section, first, end)` is least."""
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for section in range(sections):
        ends = [count] if section == sections - 1 else range(section + 1, count)
        best = {
            end: min(
                (max(worst, cost(section, first, end)), [*firsts, first])
                for first, (worst, firsts) in best.items()
                if first < end
            )
            for end in ends
        }
    return best[count][0], best[count][1][1:]


@dataclass
class _Stretch:
    """From one position to the next."""

    seconds: float
    saved_bytes: int
    parameters: set[str]


def _stretches(weights: Weights, traces: list[Trace], blocks: set[str]) -> list[_Stretch]:
    trace, names = traces[0], {p: name for name, p in weights.parameters.items()}
    calls = [call for _, call in _positions(trace, blocks)]
    firsts = [0, *(call.first for call in calls)]
    timed = [each.ops for each in traces if len(each.ops) == len(trace.ops)]
    stretches = []
    for first, end in zip(firsts, [*firsts[1:], len(trace.ops)], strict=True):
        ops = trace.ops[first:end]
        seconds = sum(min(each[at].seconds for each in timed) for at in range(first, end))
        used = {name for op in ops for name in op.parameters}
        stretches.append(_Stretch(seconds, sum(op.saved_bytes for op in ops), used))
    starting = {id(call): at for at, call in enumerate(calls, 1)}
    for call in blocks_in(trace.root, blocks):
        at = starting.get(id(call), bisect.bisect_right(firsts, call.first) - 1)
        stretches[at].parameters |= {
            names[p] for p in weights.model.get_submodule(call.name).parameters()
        }
    # Stretches that do the same work are given the same time, which takes out most of the noise.
    alike = defaultdict(list)
    for stretch, first, end in zip(stretches, firsts, [*firsts[1:], len(trace.ops)], strict=True):
        alike[tuple((op.site, op.shapes) for op in trace.ops[first:end])].append(stretch)
    for group in alike.values():
        usual = statistics.median(stretch.seconds for stretch in group)
        for stretch in group:
            stretch.seconds = usual
    return stretches


def _balance(
    weights: Weights, stretches: list[_Stretch], sections: int, microbatches: int, limit: float
) -> list[int]:
    """The first stretch of each later section."""
    sizes = {
        # A gradient and two moments, in float32.
        name: p.numel() * (weights.dtype(name).itemsize + 12 * (name in weights.trained))
        for name, p in weights.parameters.items()
    }
    spans = {}
    for first in range(len(stretches)):
        seconds, saved, held, size = 0.0, 0, set[str](), 0
        for end, stretch in enumerate(stretches[first:], first + 1):
            seconds, saved = seconds + stretch.seconds, saved + stretch.saved_bytes
            size += sum(sizes[name] for name in stretch.parameters - held)
            held |= stretch.parameters
            spans[first, end] = (seconds, saved, size)

    def memory(section: int, first: int, end: int) -> float:
        _, saved, size = spans[first, end]
        return size + saved * min(microbatches, sections - section)

    def time_if_it_fits(section: int, first: int, end: int) -> float:
        return spans[first, end][0] if memory(section, first, end) <= limit else math.inf

    slowest = _least_largest(len(stretches), sections, time_if_it_fits)[0] * TIME_MARGIN

    def memory_if_fast(section: int, first: int, end: int) -> float:
        return memory(section, first, end) if spans[first, end][0] <= slowest else math.inf

    return _least_largest(len(stretches), sections, memory_if_fast)[1]


def _holdings(weights: Weights, stretches: list[_Stretch], firsts: list[int]) -> list[list[str]]:
    ends = zip([0, *firsts], [*firsts, len(stretches)], strict=True)
    held = [{name for each in stretches[a:b] for name in each.parameters} for a, b in ends]
    spare = weights.parameters.keys() - set().union(*held)
    is_little = sum(weights.parameters[name].numel() for name in spare) <= SPARE_ELEMENTS
    # A later batch may take a way that uses them. If they are many, each goes with its neighbour.
    neighbour = held[0]
    for name in weights.parameters:
        if name not in spare:
            neighbour = next(own for own in held if name in own)
        for own in (held if is_little else [neighbour]) if name in spare else []:
            own.add(name)
    return [[name for name in weights.parameters if name in own] for own in held]


def memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def choose(
    weights: Weights,
    traces: list[Trace],
    named: list[str] | None,
    sections: int,
    microbatches: int,
    limit: float,
) -> Cuts:
    """`traces` are runs on one microbatch, and `limit` is the bytes that a section may take."""
    trace = traces[0]
    calls = [_find(weights.model, trace, name) for name in named or ()]
    blocks = _choose_blocks(weights.model, trace, sections, calls)
    positions, stretches = _positions(trace, blocks), _stretches(weights, traces, blocks)
    if named:
        firsts = []
        for name, call in zip(named, calls, strict=True):
            inside = [call, *(inner for inner in _calls_in(call) if inner.first == call.first)]
            found = (
                at for at, (_, each) in enumerate(positions, 1) if any(each is c for c in inside)
            )
            firsts.append(next(found, 0))
            if not firsts[-1]:
                raise ValueError(
                    f"cut: `{name}` is inside a checkpoint or a custom function, or a tensor from "
                    "before it later gets a hook or is changed through a view"
                )
        if sorted(set(firsts)) != firsts:
            raise ValueError("cut: the names must differ, and be in the order of the forward pass")
    elif len(stretches) < sections:
        warnings.warn(
            f"the model can be cut into only {len(stretches)} sections, so some of the {sections} "
            "have nothing to do",
            stacklevel=2,
        )
        firsts = [min(at, len(stretches)) for at in range(1, sections)]
    else:
        firsts = _balance(weights, stretches, sections, microbatches, limit)
    return Cuts(
        blocks,
        {block: at for at, (block, _) in enumerate(positions)},
        [first - 1 for first in firsts],
        _holdings(weights, stretches, firsts),
    )
