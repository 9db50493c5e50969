from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from .optimizer import Rule
from .settings import Layout

VERSION: str

_Folder: TypeAlias = str | PathLike[str]
_OnInterrupt: TypeAlias = Callable[[BaseException], None]

def run_command(words: list[str]) -> int: ...

class Memory:
    def dlpack(self, code: int, bits: int, shape: Sequence[int]) -> Any: ...

class Checkpoint:
    step: int
    path: Path
    passed_over: list[str]
    shapes: dict[str, list[int]]
    @staticmethod
    def newest(folder: _Folder) -> Checkpoint | None: ...
    def fact(self, name: str) -> str | None: ...
    def attachment(self, name: str) -> bytes | None: ...
    def weight(self, name: str) -> Memory: ...

class Trainer:
    rank: int
    def __init__(
        self,
        holdings: list[list[tuple[str, str, list[int]]]],
        make_section: Callable[[int, int, int, int, int | None, int | None], object],
        fill_weight: Callable[[str, Memory], None],
        layout: Layout,
        rule: Rule,
        clip_norm: float | None,
        scales_loss: bool,
    ) -> None: ...
    @staticmethod
    def meeting(layout: Layout) -> Trainer: ...
    def take_turns(self, is_on: bool) -> None: ...
    def set_groups(self, groups: list[tuple[list[str], Rule]]) -> None: ...
    def step(
        self, rows: list[int], on_interrupt: _OnInterrupt
    ) -> tuple[float, float | None, bool]: ...
    def evaluate(self, rows: list[int], on_interrupt: _OnInterrupt) -> float: ...
    def gather(self, text: str) -> list[str]: ...
    def weights(self, names: set[str]) -> dict[str, Memory]: ...
    def save(
        self,
        folder: _Folder,
        keep: int,
        facts: dict[str, str],
        attachments: dict[str, bytes],
        on_interrupt: _OnInterrupt,
    ) -> None: ...
    def resume(self, folder: _Folder) -> None: ...
    def trace(self) -> bytes: ...
    def close(self) -> None: ...
