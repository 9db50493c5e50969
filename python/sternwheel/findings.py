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
from .loss import EXTREMES, READERS, Kind
from .sites import number_for
from .survey import Op, Trace
from .tape import Origin
from .tensors import are_same, is_plain, is_storable
from .twin import Entry

# Over the samples, each of these gives what no microbatch can compute alone.
_STATISTICS = frozenset(["sum", "mean", "var", "std", "var_mean", "std_mean", "nansum", "nanmean"])
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


@dataclass
class Findings:
    # Every site that has been checked, and those where microbatches may differ.
    sites: set[int] = field(default_factory=set)
    harmless: set[int] = field(default_factory=set)
    # The sites that reduce the batch to one number, and the kinds of the numbers in arithmetic.
    reductions: set[int] = field(default_factory=set)
    operands: dict[int, tuple[int, int]] = field(default_factory=dict)
    # The divisions whose count is 1 where it should be 0.
    floors: set[int] = field(default_factory=set)
    # The shapes with which a reduction's site is also given something that is not the batch's.
    constants: set[tuple[int, tuple[int, ...]]] = field(default_factory=set)
    # The blocks that have effects beyond their results, so that a replay must go through them.
    leaky: set[str] = field(default_factory=set)
    # For each entry of a tape, the position after which its tensors are last read.
    last_reads: dict[Origin, int] = field(default_factory=dict)
    # What the forward pass changes on its modules, and which of that outlasts a step.
    changed: set[Entry] = field(default_factory=set)
    kept: set[Entry] = field(default_factory=set)
    draws: bool = False
    draws_in_python: bool = False
    # Whether it leaves tensors outside the model, where another thread's pass would replace them.
    escapes: bool = False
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


def _varies(ops: list[Op]) -> bool:
    """Whether the shape of an op's result depends on the samples."""
    return len({op.shapes[1] for op in ops}) > 1


def _is_over_batch(ops: list[Op]) -> bool:
    """Whether an op's input grows with the samples. In a loop over them it would not."""
    shapes = [op.shapes[0] or () for op in ops]
    return shapes[0] != shapes[-1] or any(0 in shape for shape in shapes[1:] or shapes)


def _mixing(ops: list[Op], source: Op | None) -> str | None:
    """What an op is certain to mix. `source` is the reduction that one of its inputs comes from."""
    op, is_over_batch = ops[-1], _is_over_batch(ops)
    if op.uses_batch_statistics and is_over_batch:
        return f"{op} normalises by the statistics of the batch"
    if not op.trains:
        return None
    if op.name == "cross_entropy" and len({(each.shapes[0] or ())[1:2] for each in ops}) == 3:
        classes = [each.shapes[0][1] for each in ops if each.shapes[0]]
        if _kind_of(list(classes), 0) is Kind.SUM:
            return f"{op} scores each sample against the others"
    is_statistic = op.name in EXTREMES or op.name in _STATISTICS and op.items is None
    if is_statistic and is_over_batch and not _varies(ops):
        return f"{op} is taken over the samples"
    if source and source.trains and _varies(ops):
        return f"{source} is taken over the samples, and then used for each"
    return None


def _is_half_of_reduction(ops: list[Op], readers: list[Op]) -> bool:
    """As the first op is in `x.mean(0).sum()` and `(x / len(x)).sum()`."""
    if len(readers) != 1 or readers[0].items is None or not _is_over_batch(ops):
        return False
    divisors = [op.divisor for op in ops if op.divisor is not None]
    if len(divisors) == len(ops):
        return readers[0].name == "sum" and _kind_of(divisors, 1e-6) is Kind.SUM
    return {ops[-1].name, readers[0].name} <= {"sum", "mean"} and not _varies(ops)


def _read_reductions(found: Findings, traces: list[Trace], samples: int) -> None:
    everywhere = set.intersection(*({op.site for op in trace.ops} for trace in traces))
    for op in (op for trace in traces for op in trace.ops if op.site not in everywhere):
        # Only some samples lead here, so what it is given depends on them.
        if op.items is not None and not (op.trains and op.name in EXTREMES):
            found.reductions.add(op.site)
        if op.uses_batch_statistics:
            found.mixer = f"{op} normalises by the statistics of the batch"
    readers: dict[int, list[Op]] = {}
    for op in traces[-1].ops:
        for read in op.reads:
            readers.setdefault(read, []).append(op)
    # The reductions, and the numbers that are made of them.
    sources: dict[int, Op] = {}
    for ops in _aligned(traces):
        op = ops[-1]
        made_of = [sources[read] for read in op.reads if read in sources]
        source = max(made_of, key=lambda each: each.trains, default=None)
        own_readers = readers.get(op.writes[0], []) if op.writes else []
        if _is_half_of_reduction(ops, own_readers):
            found.reductions |= {op.site, own_readers[0].site}
            source = source if _varies(ops) else op
        else:
            found.mixer = found.mixer or _mixing(ops, source)
        if op.uses_batch_statistics and not _is_over_batch(ops):
            found.harmless.add(op.site)
        elif all(each.items is not None for each in ops) and _is_over_batch(ops):
            found.reductions.add(op.site)
            source = op
            if op.name not in EXTREMES:
                found.items = max(found.items, (op.items or 0) / samples)
        elif op.items is not None and op.is_constant and op.shapes[0] is not None:
            found.constants.add((op.site, op.shapes[0]))
        # What Python does with a maximum cannot be seen, so it must be the whole batch's.
        is_read = op.name in READERS and any(each.name in EXTREMES for each in made_of)
        found.needs_totals |= is_read or bool(made_of) and _varies(ops)
        if source and not _varies(ops):
            sources |= dict.fromkeys(op.writes, source)


def _read_numbers(found: Findings, traces: list[Trace]) -> None:
    met: dict[int, list[set[Kind]]] = {}
    for ops in _aligned(traces):
        pairs = [op.operands for op in ops if op.operands]
        if len(pairs) == len(ops):
            left, right = (_kind_of([pair[at] for pair in pairs], 1e-5) for at in (0, 1))
            unfloored = [0 if pair == [0, 1] else pair[1] for pair in pairs]
            may_floor = ops[-1].divisor is not None and [0, 1] in pairs and right is not Kind.SUM
            if may_floor and len(ops) > 1 and sum(unfloored[:-1]) == unfloored[-1]:
                found.floors.add(ops[0].site)
                right = Kind.SUM
            lefts, rights = met.setdefault(ops[0].site, [set(), set()])
            lefts.add(left)
            rights.add(right)
        if len({op.decision for op in ops[:-1]}) > 1:
            found.harmless.add(ops[0].site)
    for site, both in met.items():
        # A site that is met several times must have one kind, or be a constant now and then.
        varying = [kinds - {Kind.CONSTANT} or kinds for kinds in both]
        one, other = (int(kinds.pop() if len(kinds) == 1 else Kind.OTHER) for kinds in varying)
        found.operands[site] = (one, other)


def _find_suspect(found: Findings, traces: list[Trace]) -> str | None:
    branch = None
    for ops in _aligned(traces):
        op = ops[-1]
        sizes = [each.size for each in ops if each.size is not None and math.isfinite(each.size)]
        if len({each.decision for each in ops}) > 1:
            branch = branch or f"the branch on {op}"
        is_formula = op.shapes[0] == () or op.site in found.reductions and op.name not in EXTREMES
        if len(sizes) == len(ops) and not is_formula:
            kind = _kind_of(sizes, 5e-2 if found.is_narrow else 1e-3)
            is_constant = math.isclose(min(sizes), max(sizes), rel_tol=1e-3) and not _varies(ops)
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
        if all(is_storable(value) and are_same(value, values[0]) for value in values):
            steady.add(entry)
        if not are_same(values[0], again.state.get(entry)):
            growing.add(entry)
    # A cache's size must not be kept without the cache, nor a note that hooks are in place without them.
    scratch = {name for name, _ in found.changed - steady}
    hooked = [f".{name}." for name, key in found.changed if key in _HOOKS]
    scratch |= {
        name
        for name, _ in steady
        if any(x.startswith(f".{name}." if name else ".") for x in hooked)
    }
    matters = again.loss != traces[0].loss and math.isfinite(again.loss)
    found.kept = (growing | buffers) & (storable | steady)
    found.kept |= {entry for entry in steady if matters or entry[0] not in scratch}
    for name, key in sorted((growing & storable | buffers & found.changed) - steady):
        found.mixer = (
            found.mixer or f"`{name}.{key}`".replace("`.", "`") + " keeps state from the data"
        )
    if matters and growing - steady:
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
        escapes=any(trace.escapes for trace in traces),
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
    found.draws_in_python = any(trace.draws_in_python for trace in traces)
    _read_numbers(found, traces)
    _read_state(found, traces, again, buffers)
    for trace in traces:
        _read_blocks(found, trace, cuts)
    for trace in traces:
        _read_lifetimes(found, trace, cuts)
    return found
