"""What surveys of two microbatches, and of both together, say about a model.

A value that belongs to samples adds up over the two, and a constant is the same in all three runs.
Whatever is neither mixes samples.
"""

import bisect
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

from torch import Tensor

from .cut import Cuts, blocks_in, numbered
from .loss import Kind
from .sites import number_for
from .survey import Op, Trace
from .tape import Origin
from .tensors import are_same, is_plain
from .twin import Entry

# Over the samples, each of these gives what no microbatch can compute alone.
_STATISTICS = frozenset(["sum", "mean", "var", "std", "var_mean", "std_mean", "nansum", "nanmean"])


@dataclass
class Findings:
    # Every site that has been checked, and those where microbatches may differ.
    sites: set[int] = field(default_factory=set)
    harmless: set[int] = field(default_factory=set)
    # The sites that reduce the batch to one number, and the kinds of the numbers in arithmetic.
    reductions: set[int] = field(default_factory=set)
    operands: dict[int, tuple[int, int]] = field(default_factory=dict)
    # The blocks that have effects beyond their results, so that a replay must go through them.
    leaky: set[str] = field(default_factory=set)
    # For each entry of a tape, the position after which its tensors are last read.
    last_reads: dict[Origin, int] = field(default_factory=dict)
    # What the forward pass changes on its modules, and which of that outlasts a step.
    changed: set[Entry] = field(default_factory=set)
    kept: set[Entry] = field(default_factory=set)
    draws: bool = False
    checkpoints: bool = False
    is_narrow: bool = False
    # Whether no microbatch can be computed without the whole batch's totals.
    needs_totals: bool = False
    # About how many items the loss's mean has for each sample.
    items: float = 1.0
    # The mean time of a call that computes, and the elements of the microbatch that it was timed on.
    pace: tuple[float, int] = (math.inf, 1)
    # The loss of both microbatches together, and the parameters that its gradient gets to.
    loss: float = math.nan
    reached: frozenset[str] = frozenset()
    # Whether one of them scored nothing, so that little could go wrong in it.
    is_thin: bool = False
    # What is certain to mix samples, and what is the first to look as if it did.
    mixer: str | None = None
    suspect: str | None = None

    def add(self, new: "Findings") -> None:
        for site, kinds in self.operands.items():
            now = new.operands.get(site, kinds)
            new.operands[site] = tuple(  # type: ignore[assignment]
                old if kind == Kind.CONSTANT else kind for old, kind in zip(kinds, now, strict=True)
            )
        for origin, position in self.last_reads.items():
            new.last_reads[origin] = max(position, new.last_reads.get(origin, position))
        self.is_thin = False
        for name in (each.name for each in fields(self)):
            old, value = getattr(self, name), getattr(new, name)
            setattr(self, name, old | value if isinstance(old, set | bool) else value)


def _aligned(traces: list[Trace]) -> Iterator[list[Op]]:
    """Each op of the last trace that all have, after the same op of the others."""
    tables = []
    for trace in traces:
        seen: Counter[tuple[int, str]] = Counter()
        table = {}
        for op in trace.ops:
            table[op.site, op.module, seen[op.site, op.module]] = op
            seen[op.site, op.module] += 1
        tables.append(table)
    for key in tables[-1]:
        if all(key in table for table in tables):
            yield [table[key] for table in tables]


def _kind_of(values: list[float], tolerance: float) -> Kind:
    if all(value == values[0] for value in values):
        return Kind.CONSTANT
    if math.isclose(sum(values[:-1]), values[-1], rel_tol=tolerance):
        return Kind.SUM
    if all(values) and math.isclose(sum(1 / x for x in values[:-1]), 1 / values[-1], rel_tol=1e-6):
        return Kind.RECIPROCAL
    return Kind.OTHER


def _varies(ops: list[Op], end: int) -> bool:
    """Whether the shape of an op's input (0) or result (1) depends on the samples."""
    return len({op.shapes[end] for op in ops}) > 1


def _read_reductions(found: Findings, traces: list[Trace], samples: int) -> None:
    everywhere = set.intersection(*({op.site for op in trace.ops} for trace in traces))
    for op in (op for trace in traces for op in trace.ops if op.site not in everywhere):
        # Only some samples lead here, so what it is given depends on them.
        if op.items is not None:
            found.reductions.add(op.site)
        if op.uses_batch_statistics:
            found.mixer = f"{op} normalises by the statistics of the batch"
    # The reductions, and the numbers that are made of them.
    sources: dict[int, Op] = {}
    for ops in _aligned(traces):
        op, is_over_batch = ops[-1], _varies(ops, 0) or 0 in (ops[-1].shapes[0] or ())
        made_of = [sources[read] for read in op.reads if read in sources]
        source = max(made_of, key=lambda each: each.trains, default=None)
        mixer = None
        if op.uses_batch_statistics and is_over_batch:
            mixer = f"{op} normalises by the statistics of the batch"
        elif op.uses_batch_statistics:
            found.harmless.add(op.site)
        elif is_over_batch and all(each.items is not None for each in ops):
            found.reductions.add(op.site)
            found.items, source = max(found.items, (op.items or 0) / samples), op
        elif op.trains and is_over_batch and op.name in _STATISTICS and not _varies(ops, 1):
            mixer = f"{op} is taken over the samples"
        elif source and source.trains and op.trains and _varies(ops, 1):
            mixer = f"{source} is taken over the samples, and then used for each"
        found.mixer = found.mixer or mixer
        found.needs_totals |= bool(made_of) and _varies(ops, 1)
        if source and not _varies(ops, 1):
            sources |= dict.fromkeys(op.writes, source)


def _read_numbers(found: Findings, traces: list[Trace]) -> None:
    met: dict[int, list[set[Kind]]] = {}
    for ops in _aligned(traces):
        if all(op.operands for op in ops):
            for at, kinds in enumerate(met.setdefault(ops[0].site, [set(), set()])):
                kinds.add(_kind_of([op.operands[at] for op in ops if op.operands], 1e-5))
        if len({op.decision for op in ops[:-1]}) > 1:
            found.harmless.add(ops[0].site)
    for site, both in met.items():
        # A site that is met several times must have one kind, or be a constant now and then.
        varying = [kinds - {Kind.CONSTANT} or kinds for kinds in both]
        left, right = (int(kinds.pop() if len(kinds) == 1 else Kind.OTHER) for kinds in varying)
        found.operands[site] = (left, right)


def _find_suspect(found: Findings, traces: list[Trace]) -> str | None:
    branch = None
    for ops in _aligned(traces):
        op = ops[-1]
        sizes = [each.size for each in ops if each.size is not None and math.isfinite(each.size)]
        if len({each.decision for each in ops}) > 1:
            branch = branch or f"the branch on {op}"
        is_formula = op.shapes[0] == () or op.site in found.reductions
        if len(sizes) == len(ops) and not is_formula:
            kind = _kind_of(sizes, 5e-2 if found.is_narrow else 1e-3)
            is_constant = math.isclose(min(sizes), max(sizes), rel_tol=1e-3) and not _varies(ops, 1)
            if kind is not Kind.SUM and not is_constant and any(sizes):
                return str(op)
    return branch


def _read_state(found: Findings, traces: list[Trace], again: Trace, buffers: set[Entry]) -> None:
    """A counter or a cache can be changed once a step. What sums up the data cannot."""
    found.changed = {entry for trace in (*traces, again) for entry in trace.state}
    steady, growing, storable = set(), set(), set()
    for entry in sorted(found.changed):
        values = [trace.state.get(entry) for trace in traces]
        if all(is_plain(value) or isinstance(value, Tensor) for value in values):
            storable.add(entry)
        if all(are_same(value, values[0]) for value in values) and entry in storable:
            steady.add(entry)
        if not are_same(values[0], again.state.get(entry)):
            growing.add(entry)
    # A cache's size must not be kept without the cache.
    scratch = {name for name, _ in found.changed - steady}
    found.kept = (growing | buffers) & storable | {e for e in steady if e[0] not in scratch}
    for name, key in sorted((growing & storable | buffers & found.changed) - steady):
        found.mixer = (
            found.mixer or f"`{name}.{key}`".replace("`.", "`") + " keeps state from the data"
        )
    if again.loss != traces[0].loss and growing - steady and math.isfinite(again.loss):
        name, key = min(growing - steady)
        found.mixer = (
            found.mixer or f"`{name}.{key}`".replace("`.", "`") + " keeps state between calls"
        )


def _read_blocks(found: Findings, trace: Trace, cuts: Cuts) -> None:
    calls = list(blocks_in(trace.root, cuts.blocks))
    firsts = [call.first for call in calls]
    for number, maker in trace.makers.items():
        call = calls[bisect.bisect_right(firsts, maker) - 1] if calls else trace.root
        is_inside = call.first <= maker < call.end and number not in call.outputs
        if is_inside and trace.last_looks.get(number, 0) >= call.end:
            found.leaky.add(call.name)
    for call in calls:
        has_state = any(f"{name}.".startswith(f"{call.name}.") for name, _ in found.changed)
        if has_state or not call.may_skip:
            found.leaky.add(call.name)


def _read_lifetimes(found: Findings, trace: Trace, cuts: Cuts) -> None:
    # For each op: the tape's entry that stands for it, and the last position before it.
    origins: list[Origin] = []
    positions: list[int] = []
    seen: Counter[int] = Counter()
    position = -1

    def enter(site: int, ops: int) -> None:
        origins.extend([(site, seen[site])] * ops)
        positions.extend([position] * ops)
        seen[site] += 1

    for block, call in numbered(list(blocks_in(trace.root, cuts.blocks))):
        for op in trace.ops[len(origins) : call.first]:
            enter(op.site, 1)
        position = max(position, cuts.positions.get(block, -1))
        if call.name not in found.leaky:
            enter(number_for(call.name), call.end - call.first)
    for op in trace.ops[len(origins) :]:
        enter(op.site, 1)
    positions.append(len(cuts.positions))
    for number, maker in trace.makers.items():
        if maker < len(origins):
            read = positions[trace.last_reads.get(number, maker)]
            found.last_reads[origins[maker]] = max(read, found.last_reads.get(origins[maker], -1))


def _mean_seconds(trace: Trace) -> float:
    timed = [op.seconds for op in trace.ops if op.writes]
    return sum(timed) / max(1, len(timed))


def read(
    traces: list[Trace], again: Trace, cuts: Cuts, samples: int, buffers: set[Entry]
) -> Findings:
    """`traces` are of the microbatches and then of all their `samples`, or of one microbatch alone.
    `again` is a second run on the first."""
    ops = [op for trace in traces for op in trace.ops]
    found = Findings(
        sites={op.site for op in ops},
        checkpoints=any(trace.checkpoints for trace in traces),
        is_narrow=any(trace.is_narrow for trace in traces),
        # A hook may depend on the gradient's scale, which a late division changes.
        needs_totals=any(op.name == "register_hook" for op in ops),
        is_thin=not all(math.isfinite(trace.loss) and trace.loss for trace in traces),
        pace=min((_mean_seconds(trace), trace.elements) for trace in traces),
        loss=traces[-1].loss,
        reached=frozenset(traces[-1].reached),
    )
    _read_reductions(found, traces, samples)
    found.suspect = _find_suspect(found, traces)
    _read_numbers(found, traces)
    _read_state(found, traces, again, buffers)
    for trace in traces:
        _read_blocks(found, trace, cuts)
    for trace in traces:
        _read_lifetimes(found, trace, cuts)
    return found
