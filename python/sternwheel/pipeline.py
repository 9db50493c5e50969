"""The package's one class."""

import os
import weakref
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from . import checkpoints
from .driver import Driver
from .engine import Engine
from .optimizer import Groups
from .settings import PRECISIONS, Layout, check_choice, check_count
from .weights import Weights

Folder = str | os.PathLike[str]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v", "dualpipe-v"]
Precision = Literal["f32", "fp16-mixed", "bf16-mixed", "fp16", "bf16"]


class Pipeline:
    """Trains a PyTorch model in stages, with the result of plain PyTorch on each whole batch.

    The model takes a batch's keys, and returns a loss or an object with `.loss`. It is cut on its first
    batch, and checked then and whenever a batch takes a new way through it. What would not match plain
    PyTorch raises `Unsupported`.

    The stages are threads of this process, and `model` holds the trained weights. Under `torchrun` or
    `sternwheel launch` each process runs one stage, and all must make the same calls with the same whole
    batches.

    Args:
        model: Any module. Its parameters may be on `meta`, if `weights` has them.
        optimizer: A new SGD, Adagrad, Adam or AdamW. Its groups are read at every step, so schedulers
            work. Its state is kept by the pipeline.
        stages: Devices along the pipeline. The default is what `cut` or the launcher implies, or 1.
        microbatches: How many each replica divides its samples into.
        replicas: Copies of the pipeline, which share each batch.
        schedule: The order of each stage's work.
        sections_per_stage: The depth of the schedule `interleaved`; 2 by default.
        cut: The names of the modules at which the second and later sections start. By default they are
            chosen from measured time and memory.
        allreduce: The type in which gradients cross between replicas.
        shard_optimizer: Divides the optimizer's state among the replicas.
        threads: Torch's threads for each stage on a CPU. By default the cores are shared out.
        device: `auto` takes GPUs if torch finds any.
        link: What carries tensors between processes.
        clip_norm: The limit on the norm of the optimizer's gradients together, as in `clip_grad_norm_`.
        precision: The `-mixed` ones are autocast. `fp16` and `bf16` also hold the weights in 16 bits, with
            float32 masters. In `fp16` the loss is scaled.
        weights: A folder of safetensors files, or one file, to load the model from.
        exact: False accepts statistics that are taken over each microbatch, such as batch norm's.
        trace: A file for `close` to write a Perfetto trace to.
        peer_timeout_s: The silence after which another process counts as lost.
        startup_timeout_s: How long to wait for all processes to start.
        stall_timeout_s: How long a call may go with no progress anywhere.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        stages: int | None = None,
        microbatches: int = 8,
        replicas: int | None = None,
        schedule: Schedule = "1f1b",
        sections_per_stage: int | None = None,
        cut: Sequence[str] | None = None,
        allreduce: Literal["f32", "fp16", "bf16"] = "f32",
        shard_optimizer: bool = False,
        threads: int | None = None,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        link: Literal["auto", "tcp", "nccl"] = "auto",
        clip_norm: float | None = None,
        precision: Precision = "f32",
        weights: Folder | None = None,
        exact: bool = True,
        trace: Folder | None = None,
        peer_timeout_s: float = 10,
        startup_timeout_s: float = 300,
        stall_timeout_s: float = 600,
    ) -> None:
        layout = Layout(
            stages=stages,
            replicas=replicas,
            microbatches=microbatches,
            schedule=schedule,
            sections_per_stage=sections_per_stage,
            allreduce=allreduce,
            shard_optimizer=shard_optimizer,
            threads=threads,
            device=str(device),
            link=link,
            trace=trace,
            peer_timeout_s=peer_timeout_s,
            startup_timeout_s=startup_timeout_s,
            stall_timeout_s=stall_timeout_s,
        )
        check_choice("precision", precision, list(PRECISIONS))
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm: it must be above 0, not {clip_norm}")
        named = None if cut is None else [cut] if isinstance(cut, str) else list(cut)
        modules = dict(model.named_modules(remove_duplicate=False))
        for name in named or ():
            if name not in modules:
                raise ValueError(f"cut: the model has no module `{name}`")
        autocast, narrows_weights = PRECISIONS[precision]
        groups = Groups(model, optimizer)
        store = Weights(model, groups.trained, weights, autocast if narrows_weights else None)
        self._engine = Engine(
            store, groups, layout, None if named is None else len(named), clip_norm
        )
        # This also runs when the interpreter exits.
        weakref.finalize(self, self._engine.close)
        self._driver = Driver(self._engine, named, autocast, exact)

    @property
    def rank(self) -> int:
        """This process's number in its job, from 0. Leave printing to one of them."""
        return self._engine.rank

    @property
    def steps(self) -> int:
        """The steps that have been taken, counting those before a checkpoint that was resumed."""
        return self._engine.steps

    @property
    def cut(self) -> list[str] | None:
        """The modules at which the later sections start, once there has been a batch."""
        return self._engine.cuts.names() if self._engine.has_started else None

    def step(self, /, *args: Any, **batch: Any) -> float:
        """Trains on one whole batch, and returns its loss from before the update.

        It does the work of `zero_grad`, `backward` and the optimizer's `step`. After an exception in the
        model, a refusal or a Ctrl-C, the pipeline can go on or save, and `steps` tells whether the step was
        taken. A gradient that is not finite, a dead rank or a stall ends the pipeline.
        """
        self._check_open()
        return self._driver.run((args, batch), trains=True)

    def evaluate(self, /, *args: Any, **batch: Any) -> float:
        """The loss of one whole batch, with the model in `eval` mode and no gradients."""
        self._check_open()
        return self._driver.run((args, batch), trains=False)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU, named as `model.state_dict()` names it.

        Under a launcher, every rank must call it, and each gets all of it.
        """
        engine, weights = self._engine, self._engine.weights
        values: dict[str, Tensor] = {}
        if weights.remote or engine.has_started and not engine.is_closed and engine.hides_weights:
            self._check_open()
            values = engine.trained_weights(list(weights.trained))
        copies: dict[Tensor, Tensor] = {
            parameter: values.pop(name).to(weights.origins[name][0])
            if name in values
            else weights.read(name).to("cpu", weights.origins[name][0], copy=True)
            for name, parameter in weights.parameters.items()
        }
        state = weights.model.state_dict(keep_vars=True)
        for name, value in state.items():
            if isinstance(value, Tensor):
                state[name] = (
                    copies[value] if value in copies else value.detach().to("cpu", copy=True)
                )
        return state

    def save(self, folder: Folder, *, keep: int = 3) -> None:
        """Adds a checkpoint to a folder, and deletes all but the newest `keep`.

        It has the weights, the buffers and the optimizer's state, and resumes under any layout. It does
        not have the state of a scheduler, or the place in the data.
        """
        self._check_open()
        check_count("keep", keep)
        checkpoints.save(self._engine, folder, keep, self._driver.seed)

    def resume(self, folder: Folder) -> int:
        """Goes on from the newest sound checkpoint of a folder, if it has any. Returns `steps`."""
        self._check_open()
        seed = checkpoints.resume(self._engine, folder)
        if seed is not None:
            self._driver.seed = seed
        return self.steps

    def close(self) -> None:
        """Stops the stages, and leaves the trained weights in the model.

        Under a launcher every rank must call it, and gets all of them, unless the model came on `meta`.
        """
        self._engine.close(gathers=True)

    def _check_open(self) -> None:
        if self._engine.is_closed:
            raise RuntimeError("the pipeline is closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # After an exception, the other ranks may not be there to gather with.
        self._engine.close(gathers=kind is None or self._engine.ranks == 1)

    def __repr__(self) -> str:
        if not self._engine.has_started or self._engine.is_closed:
            return f"<Pipeline, {'closed' if self._engine.is_closed else 'not started'}>"
        return f"<Pipeline on {self._engine.trainer}; cut at {self.cut}>"
