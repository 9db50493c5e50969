"""Turns the microbatches' losses into the whole batch's.

A loss is made of *reductions*: sums and means over the batch that give one number. If it is one mean,
or a sum, each microbatch only needs a weight. Otherwise a pass counts first, and each reduction then
returns the whole batch's value, so that any formula of them comes out right.
"""

import enum
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import Unsupported
from .sites import variant


class Mode(enum.IntEnum):
    MEAN = 0
    SUM = 1
    TOTALS = 2
    # Each microbatch's loss counts by its share of the samples. That is exact only for one.
    SHARES = 3


class Kind(enum.IntEnum):
    """How a value over the whole batch follows from those over its parts."""

    SUM = 0
    MEAN = 1
    ANY = 2
    ALL = 3
    CONSTANT = 4
    RECIPROCAL = 5
    OTHER = 6
    MAX = 7
    MIN = 8


def _functions(*names: str) -> frozenset[Any]:
    found = (getattr(owner, name, None) for name in names for owner in (torch, Tensor))
    return frozenset(filter(None, found))


LOSSES = frozenset(
    function
    for name, function in vars(F).items()
    if name[0] != "_" and (name.endswith("_loss") or "cross_entropy" in name or name == "kl_div")
)
_ELEMENTWISE_LOSSES = frozenset(
    {F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div}
    | {F.binary_cross_entropy, F.binary_cross_entropy_with_logits}
)
_NANMEANS = _functions("nanmean")
EXTREMES = ("max", "amax", "min", "amin")
REDUCTIONS = (
    dict.fromkeys(_functions("sum", "nansum", "count_nonzero", "dot"), Kind.SUM)
    | dict.fromkeys(_functions("mean") | _NANMEANS | LOSSES, Kind.MEAN)
    | dict.fromkeys(_functions(*EXTREMES[:2]), Kind.MAX)
    | dict.fromkeys(_functions(*EXTREMES[2:]), Kind.MIN)
    | dict.fromkeys(_functions("any"), Kind.ANY)
    | dict.fromkeys(_functions("all"), Kind.ALL)
)
ADDITIONS = _functions("add", "add_", "sub", "sub_", "subtract", "__rsub__")
PRODUCTS = _functions("mul", "mul_", "multiply")
QUOTIENTS = _functions("div", "div_", "divide", "true_divide")
ARITHMETIC = ADDITIONS | PRODUCTS | QUOTIENTS
# On one number, these change at most its sign, type or shape.
_KEEPERS = _functions(
    "neg", "to", "float", "double", "type_as", "cpu", "clone", "detach"
) | _functions("contiguous", "squeeze", "unsqueeze", "view", "reshape", "mean", "sum")
READERS = ("item", "__float__", "__int__", "__index__", "tolist")
_READERS = _functions(*READERS)

# A reduction's kind, value and count. The count is 1 unless it is a mean.
Record = tuple[int, float, float]
# A section, a site, and how often the section has met it before.
Key = tuple[int, int, int]


def loss_in(output: Any) -> Tensor:
    """The loss in what a model has returned."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, tuple | list) and output and not hasattr(output, "loss"):
        loss = output[0]
    else:
        loss = getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
        raise Unsupported(
            f"the model returned {found}, but it must return one number as its loss, or an object "
            "with `.loss`; does the batch have its labels?"
        )
    return loss


def count_of(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> float | None:
    """What a mean divides by, or None for a loss that is a sum."""
    first = args[0] if args else kwargs["input"]
    reduction, weight = kwargs.get("reduction", "mean"), kwargs.get("weight")
    if func not in LOSSES:
        return first.numel() - (first.isnan().sum().item() if func in _NANMEANS else 0)
    if reduction != "mean":
        return len(first) if reduction == "batchmean" else None
    if func in (F.mse_loss, F.l1_loss) and weight is not None:
        return weight.sum().item()
    if func in _ELEMENTWISE_LOSSES:
        return math.prod(torch.broadcast_shapes(first.shape, args[1].shape))
    if "ignore_index" in kwargs and not args[-1].is_floating_point():
        ignored = kwargs["ignore_index"]
        is_scored = args[-1] != (-100 if ignored is None else ignored)
        return (is_scored if weight is None else weight[args[-1][is_scored].long()]).sum().item()
    with torch.no_grad():
        return func(*args, **kwargs | {"reduction": "none"}).numel()


def totals_of(records: list[dict[Key, Record]]) -> dict[Key, Record]:
    """The whole batch's value and count for each reduction, from each microbatch's."""
    by_key: dict[Key, list[Record]] = {}
    for own in records:
        for key, record in own.items():
            by_key.setdefault(key, []).append(record)
    totals = {}
    for key, parts in by_key.items():
        kind, count = parts[0][0], sum(part[2] for part in parts)
        value = sum(part[1] * part[2] for part in parts)
        if kind == Kind.MEAN:
            value = value / count if count else 0.0
        elif kind in (Kind.MAX, Kind.MIN):
            value = (max if kind == Kind.MAX else min)(part[1] for part in parts)
        elif kind != Kind.SUM:
            value = value == count if kind == Kind.ALL else value > 0
        totals[key] = (kind, value, count)
    return totals


def are_alike(first: dict[Key, Record], second: dict[Key, Record], tolerance: float) -> bool:
    """Whether two passes over a microbatch found the same, but for reductions over nothing."""
    for key in first.keys() | second.keys():
        one, other = (own.get(key, (0, 0, 0)) for own in (first, second))
        values = one[1] * one[2], other[1] * other[2]
        if not math.isclose(*values, rel_tol=tolerance, abs_tol=tolerance / 100):
            return not math.isfinite(sum(values))
        if Kind.MEAN in (one[0], other[0]) and not math.isclose(
            one[2], other[2], rel_tol=tolerance
        ):
            return False
    return True


def is_uneven(losses: dict[int, float]) -> bool:
    """Whether microbatches differ in their losses, though each was given the whole batch's totals."""
    finite = [loss for loss in list(losses.values()) if math.isfinite(loss)]
    return bool(finite) and not math.isclose(min(finite), max(finite), rel_tol=1e-6)


class Known(Protocol):
    """What surveys have found out about the loss."""

    operands: dict[int, tuple[int, int]]
    floors: set[int]
    constants: set[tuple[int, tuple[int, ...]]]


class Guard(Protocol):
    """Calls a job off when it needs a check."""

    def agree(self, site: int, value: float) -> None: ...

    def visit(self, site: int) -> None: ...


class Terms:
    """Follows one microbatch's reductions through one section."""

    def __init__(
        self,
        section: int,
        known: Known,
        totals: dict[Key, Record] | None,
        share: float,
        guard: Guard,
    ) -> None:
        """Without `totals` it only finds the loss's count."""
        self.section, self.known, self.totals = section, known, totals
        self.share, self.guard = share, guard
        # By id: a tensor that is only one plain sum short of being a reduction, its kind and count.
        self.halves: dict[int, tuple[Tensor, Kind, float]] = {}
        self.records: dict[Key, Record] = {}
        self.seen: Counter[int] = Counter()
        # By id: a tensor of one number, its version, its kind and, for a mean, its count.
        self.kinds: dict[int, tuple[Tensor, int, Kind, float]] = {}
        # The numbers that Python has read out of those.
        self.numbers: list[float] = []

    def kind_of(self, value: object) -> tuple[Kind | None, float]:
        known = self.kinds.get(id(value))
        if known is None:
            return None, 0
        return known[2] if known[0]._version == known[1] else Kind.OTHER, known[3]

    def _mark(self, tensor: Tensor, kind: Kind, count: float = 1) -> Tensor:
        self.kinds[id(tensor)] = (tensor, tensor._version, kind, count)
        return tensor

    def reduce(self, site: int, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call at a site that reduces over the batch."""
        first, kind = args[0] if args else kwargs.get("input"), REDUCTIONS.get(func)
        if func in QUOTIENTS and isinstance(args[-1], int | float):
            result = func(*args, **kwargs)
            self.halves[id(result)] = (result, Kind.MEAN, args[-1])
            return result
        if id(first) in self.halves:
            return self._reduced(site, func(*args, **kwargs), *self.halves.pop(id(first))[1:])
        is_constant = (site, getattr(first, "shape", None)) in self.known.constants
        if (
            kind is None
            or kwargs.get("reduction") == "none"
            or id(first) in self.kinds
            or is_constant
        ):
            return self.follow(site, func, args, kwargs)
        count = count_of(func, args, kwargs) if kind is Kind.MEAN else 1
        if count is None:
            kind, count = Kind.SUM, 1
        elif count == 0:
            # A mean of nothing is NaN, and so is its gradient.
            func, kwargs = (
                (func, kwargs | {"reduction": "sum"}) if func in LOSSES else (torch.nansum, kwargs)
            )
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.numel() == 1:
            return self._reduced(site, result, kind, count)
        if kind <= Kind.MEAN and result.numel():
            count = count / result.numel() if kind is Kind.MEAN else 1
            self.halves[id(result)] = (result, kind, count)
        return result

    def _reduced(self, site: int, result: Tensor, kind: Kind, count: float) -> Tensor:
        if self.totals is None:
            return self._mark(result, kind, count) if kind <= Kind.MEAN else result
        total = self._total(site, (int(kind), result.item(), count))
        if total is not None and result.requires_grad and kind <= Kind.MEAN:
            # The backward pass starts from the microbatch's share, which is right for all that does
            # not depend on the batch. This undoes it for what does.
            weight = count / (total[2] or 1) if kind is Kind.MEAN else 1
            result = (result - result.detach()) * (weight / self.share) + total[1]
        elif total is not None:
            result = torch.full_like(result, total[1])
        return self._mark(result, Kind.OTHER)

    def _total(self, site: int, record: Record) -> Record | None:
        key = (self.section, site, self.seen[site])
        self.seen[site] += 1
        self.records[key] = record
        return self.totals.get(key) if self.totals else None

    def follow(self, site: int, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Any other call, once there has been a reduction or at a site of arithmetic."""
        is_arithmetic = func in ARITHMETIC and len(args) == 2 and are_numbers(args)
        # In a microbatch of one sample, what belongs to the samples is one number too.
        if is_arithmetic and (
            site in self.known.operands or not any(getattr(x, "ndim", 0) for x in args)
        ):
            return self._arithmetic(site, func, args, kwargs)
        kind, count = self.kind_of(args[0]) if args else (None, 0)
        result = func(*args, **kwargs)
        if kind is None:
            return result
        if func in _READERS and not isinstance(result, list):
            self.numbers.append(result)
        elif func in _KEEPERS and result.numel() == 1:
            self._mark(result, kind, count)
        elif isinstance(result, Tensor) and result.dim() == 0:
            self._mark(result, Kind.OTHER)
        return result

    def _arithmetic(self, site: int, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        (left, count), (right, other_count) = map(self.kind_of, args)
        is_followed = left is not None or right is not None
        surveyed = self.known.operands.get(site, (Kind.OTHER, Kind.OTHER))
        is_count = func in QUOTIENTS and not getattr(args[1], "requires_grad", False)
        if is_count and right is None and surveyed[1] == Kind.SUM:
            is_constant = left is None and surveyed[0] == Kind.CONSTANT
            return self._divide_by_size(
                site, func, args, kwargs, Kind.CONSTANT if is_constant else left
            )
        for at, (kind, other) in enumerate(
            [(left, right), (right, left)] if func in PRODUCTS else ()
        ):
            if kind is not None or not isinstance(args[1 - at], Tensor):
                continue
            if surveyed[at] == Kind.RECIPROCAL:
                divide = Tensor.div_ if func is Tensor.mul_ else Tensor.div
                size = 1 / float(args[at])
                return self._divide_by_size(site, divide, (args[1 - at], size), {}, other)
            if surveyed[at] == Kind.SUM and other is not None and not torch.is_tensor(args[at]):
                return self._mark(func(args[1 - at], self._whole(site, args[at])), Kind.OTHER)
            if other is not None and args[at] != 0:
                # A term with a weight of zero shows nothing in a check.
                self.guard.visit(variant(site, "counts"))
        if not is_followed:
            return func(*args, **kwargs)
        for at, kind in enumerate((left, right)):
            if kind is None and surveyed[at] == Kind.CONSTANT:
                self.guard.agree(
                    site, float(args[at].detach() if isinstance(args[at], Tensor) else args[at])
                )
        left, right = (
            kind if kind is not None else Kind.CONSTANT if known == Kind.CONSTANT else Kind.OTHER
            for kind, known in zip((left, right), surveyed, strict=True)
        )
        if is_count and (left, right) == (Kind.SUM, Kind.SUM):
            count = args[1].item()
            # A count of zero would drop the sum.
            kind = Kind.MEAN if count or args[0] == 0 else Kind.OTHER
            return self._mark(func(args[0], args[1] if count else 1, **kwargs), kind, count)
        kind = Kind.OTHER
        if Kind.CONSTANT in (left, right) and not (func in QUOTIENTS and left is Kind.CONSTANT):
            constant = args[right is Kind.CONSTANT]
            kind, count = (left, count) if right is Kind.CONSTANT else (right, other_count)
            # Every microbatch would add the constant to a sum.
            is_zero = not getattr(constant, "requires_grad", False) and constant == 0
            if kind is Kind.SUM and func in ADDITIONS and not is_zero:
                kind = Kind.OTHER
        elif func in ADDITIONS and (left, right) == (Kind.SUM, Kind.SUM):
            kind = Kind.SUM
        return self._mark(func(*args, **kwargs), kind, count)

    def _divide_by_size(
        self, site: int, func: Any, args: Any, kwargs: Any, left: Kind | None
    ) -> Any:
        """A division by a number that grows with the batch, such as `len(x)`."""
        size = float(args[1])
        if size == 1 and args[0] == 0:
            # That is either one item or `max(1, 0)`, and only a check tells which.
            self.guard.visit(variant(site, "is one"))
            size = float(site not in self.known.floors)
        if self.totals is not None and left is not None:
            return self._mark(func(args[0], self._whole(site, size) or 1, **kwargs), Kind.OTHER)
        is_mean = left in (None, Kind.SUM) and self._source(size) in (None, size)
        is_mean &= bool(size or args[0] == 0)
        result = func(args[0], args[1] if size else 1, **kwargs)
        if is_mean:
            return self._reduced(site, result, Kind.MEAN, size)
        return self._mark(result, Kind.OTHER)

    def _source(self, size: float) -> float | None:
        """The sum that Python has made a size of, as in `max(1, mask.sum().item())`."""
        return next((number for number in self.numbers if abs(number - size) <= 1), None)

    def _whole(self, site: int, size: float) -> float:
        """The whole batch's size, if there are totals."""
        if self.totals is None or self._source(size) is not None:
            return size
        total = self._total(site, (int(Kind.SUM), size, 1))
        return total[1] if total else size


def are_numbers(values: Any) -> bool:
    return all(
        value.numel() == 1 and value.dim() <= 1
        if isinstance(value, Tensor)
        else isinstance(value, int | float)
        for value in values
    )
