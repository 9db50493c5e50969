"""Plain PyTorch, which every test holds the pipeline to."""

import os
from collections.abc import Callable
from typing import Any

import pytest
import sternwheel
import torch
from torch import Tensor, nn
from zoo import Batch, Case

DEVICE = os.environ.get("STERNWHEEL_TEST_DEVICE", "cpu")
torch.backends.cudnn.allow_tf32 = False

MakeOptimizer = Callable[[nn.Module], torch.optim.Optimizer]


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1)


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    # With the usual epsilon, a gradient that is only rounding would move its weight by a whole step.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1)


def pipeline(
    model: nn.Module, optimizer: MakeOptimizer = sgd, **options: object
) -> sternwheel.Pipeline:
    usual: dict[str, Any] = {"stages": 2, "microbatches": 3, "device": DEVICE}
    return sternwheel.Pipeline(model, optimizer(model), **usual | options)


def plain_loss(model: nn.Module, batch: Batch) -> Tensor:
    # Some models change their inputs.
    output = model(**{key: x.clone() if isinstance(x, Tensor) else x for key, x in batch.items()})
    return output if isinstance(output, Tensor) else output["loss"]


def plain_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, clip_norm: float | None = None
) -> float:
    optimizer.zero_grad()
    loss = plain_loss(model, batch)
    loss.backward()
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    return loss.item()


def assert_same(
    found: dict[str, Tensor], expected: dict[str, Tensor], within: float = 1e-5
) -> None:
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=within, check_device=False)


def copied(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_matches(case: Case, optimizer: MakeOptimizer = sgd, **options: Any) -> None:
    (reference, batches), (model, _) = case(), case()
    plain = optimizer(reference)
    expected = [plain_step(reference, plain, batch, options.get("clip_norm")) for batch in batches]
    with pipeline(model, optimizer, **options) as pipe:
        assert [pipe.step(**batch) for batch in batches] == pytest.approx(expected, abs=1e-5)
        assert_same(pipe.state_dict(), reference.state_dict())
        held_out = plain_loss(reference.eval(), batches[0]).item()
        assert pipe.evaluate(**batches[0]) == pytest.approx(held_out, abs=1e-5)
    assert_same(model.state_dict(), reference.state_dict())
    assert all(module.training for module in model.modules())
