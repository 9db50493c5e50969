"""Takes a batch through the pipeline, with all the checks and passes that plain PyTorch's result needs."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from . import cut, findings, randomness
from .batch import Arguments, Batch, Path
from .cut import Cuts
from .engine import Engine, Outcome
from .errors import Unsupported
from .findings import Findings
from .job import Cause, Job, Trouble
from .loss import Mode, is_uneven, totals_of
from .sites import number_for
from .survey import Surveyor, Trace

# A reduction may depend on the total of another, and that on a third.
MOST_COUNTING_PASSES = 4
ADVICE = "; `exact=False` accepts statistics that are taken over each microbatch"

Samples = range | list[int]


@dataclass
class Way:
    """What is known of batches of one form, for the model as it is set."""

    findings: Findings = field(default_factory=Findings)
    mode: Mode = Mode.MEAN
    counting_passes: int = 1
    is_exact: bool = True
    takes_shortcuts: bool = True
    # Checks go on until one has had something scored in all its samples, or these run out.
    checks_left: int = 8


@dataclass
class Task:
    """A call of `step` or `evaluate`."""

    batch: Batch
    pieces: list[range]
    trains: bool
    autocast: torch.dtype | None
    fingerprint: int
    way: Way = field(default_factory=Way)
    trusted: frozenset[int] = frozenset()


def _are_close(first: float | None, second: float | None, tolerance: float) -> bool:
    if first is None or second is None or not math.isfinite(first + second):
        # Nothing is scored, or a scaled gradient has overflowed.
        return True
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * 1e-3)


def _have_same_gradients(first: Outcome, second: Outcome) -> bool:
    """Rounding can flip a ReLU, and is all that there is of a gradient that should be zero."""
    largest = max((float(sketch.norm()) for sketch in second.sketch.values()), default=0.0)
    for name in first.sketch.keys() | second.sketch.keys():
        one, other = (each.sketch.get(name, torch.zeros(())) for each in (first, second))
        if (one - other).norm() > 3e-2 * other.norm() + 1e-4 * largest:
            return False
    return True


class Driver:
    def __init__(
        self, engine: Engine, named: list[str] | None, autocast: torch.dtype | None, exact: bool
    ) -> None:
        self.engine, self.named, self.autocast, self.exact = engine, named, autocast, exact
        self.seed = engine.from_first(torch.initial_seed)
        self.ways: dict[object, Way] = {}
        self.shared: dict[Path, int] = {}
        self.setting: object = None

    def run(self, arguments: Arguments, trains: bool) -> float:
        engine, batch = self.engine, Batch(arguments, self.shared)
        kind = engine.layout.device
        autocast = (
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.autocast
        )
        pieces = batch.pieces(engine.layout.microbatches * (engine.layout.replicas or 1))
        task = Task(batch, pieces, trains, autocast, batch.fingerprint() if engine.ranks > 1 else 0)
        if engine.has_started:
            return self._run(task)
        engine.groups.read()
        self._start(task)
        try:
            return self._run(task)
        except BaseException:
            # A batch that was refused should not decide the cut.
            if not self.ways:
                with contextlib.suppress(RuntimeError, ValueError):
                    engine.trainer.gather("")
                    if engine.weights.narrow:
                        engine.give_back()
                    engine.stop()
                    engine.weights.lent.clear()
            raise

    def _start(self, task: Task) -> None:
        engine, layout = self.engine, self.engine.layout

        def plan() -> dict[str, Any]:
            traces = self._survey(task, [task.pieces[0]] * 2)[0]
            limit = cut.memory_of(engine.device) / layout.depth
            return vars(
                cut.choose(
                    engine.weights, traces, self.named, layout.sections, layout.microbatches, limit
                )
            )

        dtypes = {task.autocast, *map(engine.weights.dtype, engine.weights.trained)}
        engine.start(Cuts(**engine.from_first(plan)), torch.float16 in dtypes)

    def _survey(self, task: Task, runs: list[Samples]) -> tuple[list[Trace], Trace, bool]:
        """A trace of each run, one of the first run done twice, and whether the model draws."""
        surveyor = Surveyor(self.engine.weights, self.engine.device, task.autocast)
        try:
            with surveyor.watching():
                # The first run pays for whatever torch sets up, and shows whether there are draws.
                first = surveyor.run(task.batch.take(runs[0]))
                if surveyor.draws:
                    first = surveyor.run(task.batch.take(runs[0]))
                again = (
                    surveyor.run(task.batch.take(runs[0]), goes_on=True) if first.state else first
                )
                traces = [first, *(surveyor.run(task.batch.take(run)) for run in runs[1:])]
                first.escapes = surveyor.has_left_tensors()
                return traces, again, surveyor.draws
        except Exception as error:
            if not isinstance(error, Unsupported):
                error.add_note(
                    f"Raised as the model was tried on microbatch {task.pieces.index(runs[0])}, "  # type: ignore[arg-type]
                    "before any stage ran it."
                )
                if whole := ", ".join(f"`{path[-1]}`" for path in self.shared):
                    error.add_note(f"With no item for each sample, these are not divided: {whole}.")
            raise

    def _run(self, task: Task) -> float:
        model = self.engine.weights.model
        if task.trains:
            return self._run_checked(task)
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            return self._run_checked(task)
        finally:
            # A module may do more in `train` than set its flag.
            model.train(modes[0][1])
            for module, mode in modes:
                module.training = mode

    def _run_checked(self, task: Task) -> float:
        engine = self.engine
        if engine.refresh() or self.setting is None:
            modules = engine.snapshot.modules.values()
            drops = [
                module.p > 0
                for module in modules
                if isinstance(module, nn.modules.dropout._DropoutNd)
            ]
            self.setting = (*(module.training for module in modules), *drops)
        key = (self.setting, task.batch.form, task.trains, task.autocast, len(task.pieces) > 1)
        task.way = self.ways.get(key, task.way)
        for piece in range(0, len(task.pieces), -(-len(task.pieces) // 3)):
            if task.way.checks_left:
                self._check(task, piece, piece)
                task.way.checks_left = task.way.checks_left - 1 if task.way.findings.is_thin else 0
        if key not in self.ways:
            engine.stored = engine.stored if self.ways else None
            self.ways[key] = task.way
            engine.weights.checkpoint = engine.resumes_from = None
            engine.weights.drop_remote()
        while True:
            job, outcome = self._solve(task, list(task.pieces), is_check=False)
            trouble = outcome.trouble
            if trouble is None:
                engine.keep_state(job.state)
                if task.trains:
                    engine.groups.note_step()
                self._check_late(task, job)
                # The step was over before the interrupt could call it off.
                if (Cause.INTERRUPT, 0) in job.exceptions:
                    raise job.exceptions[Cause.INTERRUPT, 0]
                return outcome.loss
            if trouble.cause in (Cause.UNEVEN, Cause.RECOUNT):
                self._accept_or_refuse(task.way)
                continue
            if trouble.cause != Cause.NEW_WAY:
                raise self._exception(job, trouble)
            site, other = trouble.details
            self._check(task, trouble.piece, other)
            task.trusted |= {trouble.piece, other}
            (task.way.findings.sites if other == trouble.piece else task.way.findings.harmless).add(
                site
            )

    def _check_late(self, task: Task, job: Job) -> None:
        """Replicas in different processes find out only after a step that they have disagreed."""
        for site, pieces in sorted(job.disagreements.items()):
            if site not in task.way.findings.harmless:
                try:
                    self.engine.refresh()
                    self._check(task, *pieces)
                except Unsupported as error:
                    if task.trains:
                        error.add_note(
                            "This step has been taken already; resume from a checkpoint."
                        )
                    raise
                task.way.findings.harmless.add(site)

    def _exception(self, job: Job, trouble: Trouble) -> BaseException:
        if (trouble.cause, trouble.piece) in job.exceptions:
            return job.exceptions[trouble.cause, trouble.piece]
        match trouble.cause:
            case Cause.INTERRUPT:
                return KeyboardInterrupt(f"rank {trouble.rank} was interrupted")
            case Cause.ERROR:
                return RuntimeError(f"rank {trouble.rank}: {trouble.text}")
            case Cause.NOT_FINITE:
                return FloatingPointError(trouble.text)
        return Unsupported(trouble.text)

    def _accept_or_refuse(self, way: Way) -> None:
        """For a model that mixes samples."""
        if not self.exact:
            way.is_exact, way.mode = False, Mode.MEAN
            return
        found = way.findings
        cause = found.mixer or (
            f"the first sign is at {found.suspect}"
            if found.suspect
            else "a part of the loss, or of its gradient, is no mean or sum over the samples"
        )
        if found.draws_in_python and not found.mixer:
            cause += ", unless draws from `random` or numpy for each sample have upset the check"
        raise Unsupported(f"microbatches would not give the whole batch's result: {cause}{ADVICE}")

    def _solve(self, task: Task, pieces: list[Samples], is_check: bool) -> tuple[Job, Outcome]:
        """Runs some microbatches as a batch, again if that shows that they need more care."""
        way, has_retried = task.way, False
        while True:
            job = self._job(task, pieces, is_check)
            with randomness.preserved() if way.findings.draws else contextlib.nullcontext():
                job, outcome = self._count_and_run(task, job)
            cause = outcome.trouble and outcome.trouble.cause
            if outcome.trouble and cause == Cause.FORM:
                fits = Mode(outcome.trouble.details[0])
                way.mode = fits if fits is Mode.SUM or way.is_exact else Mode.SHARES
            elif cause == Cause.RECOUNT and way.counting_passes < MOST_COUNTING_PASSES:
                way.counting_passes += 1
            elif cause == Cause.SHORTCUT and not has_retried:
                # One section may have filled a cache, which the next then found full.
                has_retried = True
            elif cause == Cause.SHORTCUT and way.takes_shortcuts:
                way.takes_shortcuts = False
            else:
                return job, outcome

    def _job(self, task: Task, pieces: list[Samples], is_check: bool) -> Job:
        way, samples, step = task.way, sum(map(len, pieces)), self.engine.steps
        seeds = [0] * len(pieces)
        if way.findings.draws and not is_check:
            seeds = [number_for(f"{self.seed} {step} {task.trains} {piece[0]}") for piece in pieces]
        return Job(
            [task.batch.take(piece) for piece in pieces],
            [len(piece) / samples for piece in pieces],
            seeds,
            way.findings,
            way.mode if len(pieces) > 1 else Mode.SHARES,
            task.autocast,
            trains=task.trains,
            has_gradients=task.trains,
            is_exact=way.is_exact,
            takes_shortcuts=way.takes_shortcuts,
            is_check=is_check,
            trusted=task.trusted,
            divisor=2.0 ** round(math.log2(way.findings.items * samples)),
        )

    def _count_and_run(self, task: Task, job: Job) -> tuple[Job, Outcome]:
        for _ in range(task.way.counting_passes if job.mode is Mode.TOTALS else 0):
            counting = job.again(trains=False, expected=None)
            outcome = self.engine.run(counting, task.fingerprint)
            if (
                outcome.trouble
                or (Cause.INTERRUPT, 0) in counting.exceptions
                and self.engine.ranks == 1
            ):
                return counting, replace(outcome, trouble=min(counting.troubles))
            job.totals = totals_of([found for _, found in sorted(counting.records.items())])
            job.expected, job.exceptions = counting.records, counting.exceptions
        return job, self.engine.run(job, task.fingerprint)

    def _check(self, task: Task, piece: int, other: int) -> None:
        """Compares a microbatch and a few more samples in the pipeline with both together in the model."""
        engine, first = self.engine, task.pieces[piece]
        runs: list[Samples] = [first]
        if len(task.pieces) > 1:
            # Of another size, so that what depends on the size shows.
            second = list(task.pieces[other if other != piece else piece - 1])
            spare = [at for at in range(task.batch.samples) if at not in first and at not in second]
            if other == piece:
                second = (second + spare + list(first))[: 3 if len(first) == 2 else 2]
            elif len(second) == len(first):
                second.append((spare or second)[0])
            runs += [second, [*first, *second]]

        def survey() -> dict[str, Any]:
            traces, again, draws = self._survey(task, runs)
            modules = engine.snapshot.modules.items()
            buffers = {(name, key) for name, module in modules for key in module._buffers}
            return vars(findings.read(traces, again, engine.cuts, len(runs[-1]), buffers)) | {
                "draws": draws
            }

        # What is learned counts only if the check passes.
        old, way = task.way, replace(task.way, findings=replace(task.way.findings))
        task.way = way
        way.findings.add(Findings(**engine.from_first(survey)))
        way.is_exact &= len(runs) > 1
        try:
            self._compare(task, runs)
            vars(old).update(vars(way))
        finally:
            task.way = old

    def _compare(self, task: Task, runs: list[Samples]) -> None:
        way, found = task.way, task.way.findings
        names = ", ".join(f"`{name}`" for name in self.engine.cuts.names()) or "nothing"
        is_rough = found.is_narrow or self.engine.layout.device == "cuda"
        of_loss, of_gradient = (
            (2e-2, 1e-1) if found.is_narrow else (2e-3, 2e-2) if is_rough else (2e-5, 1e-3)
        )

        def run(pieces: list[Samples]) -> Outcome | None:
            job, outcome = self._solve(task, pieces, is_check=True)
            cause = outcome.trouble and outcome.trouble.cause
            if (
                cause in (Cause.UNEVEN, Cause.RECOUNT)
                or job.mode is Mode.TOTALS
                and is_uneven(job.losses)
            ):
                return None
            if outcome.trouble and not (cause == Cause.NOT_FINITE and math.isnan(found.loss)):
                raise self._exception(job, outcome.trouble)
            if (Cause.INTERRUPT, 0) in job.exceptions and self.engine.ranks == 1:
                raise job.exceptions[Cause.INTERRUPT, 0]
            lost = (
                found.reached - outcome.sketch.keys() if task.trains and not outcome.trouble else ()
            )
            if lost and len(pieces) == 1:
                raise Unsupported(
                    f"cut at {names}, no gradient gets to `{min(lost)}`; name another `cut`"
                )
            return outcome

        if found.mixer and way.is_exact:
            self._accept_or_refuse(way)
        with self.engine.weights.guarded():
            whole = run(runs[-1:])
            if whole and not _are_close(whole.loss, found.loss, of_loss) and way.takes_shortcuts:
                way.takes_shortcuts = False
                whole = run(runs[-1:])
        assert whole is not None
        if not _are_close(whole.loss, found.loss, of_loss):
            raise Unsupported(
                f"cut at {names}, the model's loss is {whole.loss}, and not {found.loss}; something "
                "gets across a cut outside torch's calls, or is random outside torch's generators"
            )
        if not way.is_exact:
            return
        if found.needs_totals:
            way.mode = Mode.TOTALS
        while True:
            parts = run(runs[:-1])
            if parts and _are_close(parts.loss, whole.loss, of_loss):
                is_alike = found.is_narrow or _have_same_gradients(parts, whole)
                if is_alike and _are_close(parts.gradient_norm, whole.gradient_norm, of_gradient):
                    return
            if way.mode is Mode.TOTALS:
                return self._accept_or_refuse(way)
            way.mode = Mode.TOTALS
