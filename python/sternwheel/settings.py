"""A pipeline's layout, as the binding reads it."""

import os
from dataclasses import dataclass, replace

import torch

# Each schedule's sections on a stage, and whether it postpones weight gradients.
SCHEDULES = {
    "gpipe": (1, False),
    "F-then-B": (1, False),
    "1f1b": (1, False),
    "1F1B": (1, False),
    "interleaved": (2, False),
    "zb-h1": (1, True),
    "zb-v": (2, True),
    "dualpipe-v": (2, True),
}

# The type of autocast's products, and whether the weights have it too.
PRECISIONS = {
    "f32": (None, False),
    "fp16-mixed": (torch.float16, False),
    "bf16-mixed": (torch.bfloat16, False),
    "fp16": (torch.float16, True),
    "bf16": (torch.bfloat16, True),
}


def check_choice(key: str, value: object, choices: list[str]) -> None:
    if value not in choices:
        raise ValueError(f"{key}: it must be one of {', '.join(choices)}, not {value!r}")


def check_count(key: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key}: it must be a whole number of at least 1, not {value!r}")


@dataclass(frozen=True)
class Layout:
    stages: int | None
    replicas: int | None
    microbatches: int
    schedule: str
    sections_per_stage: int | None
    allreduce: str
    shard_optimizer: bool
    threads: int | None
    device: str
    link: str
    trace: str | os.PathLike[str] | None
    peer_timeout_s: float
    startup_timeout_s: float
    stall_timeout_s: float

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, list(SCHEDULES))
        check_choice("allreduce", self.allreduce, ["f32", "fp16", "bf16"])
        check_choice("device", self.device, ["auto", "cpu", "cuda"])
        check_choice("link", self.link, ["auto", "tcp", "nccl"])
        check_count("microbatches", self.microbatches)
        for key in ("stages", "replicas", "sections_per_stage", "threads"):
            if getattr(self, key) is not None:
                check_count(key, getattr(self, key))
        if self.sections_per_stage and self.schedule != "interleaved":
            raise ValueError("sections_per_stage: it is only for the schedule `interleaved`")

    @property
    def depth(self) -> int:
        """The sections on each stage."""
        return self.sections_per_stage or SCHEDULES[self.schedule][0]

    @property
    def sections(self) -> int:
        return (self.stages or 1) * self.depth

    @property
    def postpones(self) -> bool:
        return SCHEDULES[self.schedule][1]

    def for_meeting(self) -> "Layout":
        """That of a trainer in which every rank is a replica."""
        plain = replace(self, stages=1, replicas=None, schedule="1f1b", sections_per_stage=None)
        return replace(plain, threads=1, device="cpu", link="tcp", trace=None)

    def resolved(self, ranks: int, cuts: int | None) -> "Layout":
        """With what follows from the number of processes, the named cuts and the machine."""
        stages = self.stages or (
            max(1, ranks // (self.replicas or 1)) if cuts is None else -(-(cuts + 1) // self.depth)
        )
        replicas = self.replicas or max(1, ranks // stages)
        if ranks > 1 and stages * replicas != ranks:
            raise ValueError(
                f"stages: each of the launcher's {ranks} processes drives one device, "
                f"but there are {stages} x {replicas} stages and replicas"
            )
        if cuts is not None and cuts + 1 != stages * self.depth:
            raise ValueError(
                f"cut: it makes {cuts + 1} sections, but `{self.schedule}` on {stages} stages "
                f"has {stages * self.depth}"
            )
        has_gpu = self.device != "cpu" and torch.cuda.is_available()
        if self.device == "cuda" and not has_gpu:
            raise ValueError("device: torch finds no GPU")
        return replace(self, stages=stages, replicas=replicas, device="cuda" if has_gpu else "cpu")
