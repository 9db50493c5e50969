"""The manual's examples run."""

import math
import re
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[2] / "docs/pytorch.md"


def run_example(at: int) -> dict[str, object]:
    names: dict[str, object] = {}
    exec(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[at], names)  # noqa: S102
    return names


def test_a_model_of_ones_own_learns() -> None:
    assert run_example(0)["loss"] < math.log(2) / 2


def test_a_pretrained_model_gets_an_adapter(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    assert run_example(1)["pipe"].steps == 3
    assert (tmp_path / "adapter/adapter_model.safetensors").is_file()
