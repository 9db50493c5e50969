"""torch.optim's rules, groups and schedulers, and what is refused."""

from collections.abc import Callable

import pytest
import sternwheel
import torch
from support import MakeOptimizer, adamw, assert_matches, assert_same, pipeline, plain_step
from torch import Tensor, nn, optim
from zoo import EXACT, Net, case, layer, points


def grouped(model: nn.Module) -> list[dict[str, object]]:
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    return [{"params": matrices}, {"params": others[1:], "lr": 0.03, "weight_decay": 0.0}]


OPTIMIZERS: dict[str, MakeOptimizer] = {
    "momentum": lambda m: optim.SGD(grouped(m), 0.1, momentum=0.8, weight_decay=0.1),
    "nesterov": lambda m: optim.SGD(grouped(m), 0.1, momentum=0.8, nesterov=True),
    "momentum in one group": lambda m: optim.SGD(
        [grouped(m)[0] | {"momentum": 0.9}, grouped(m)[1]], 0.1
    ),
    "adagrad": lambda m: optim.Adagrad(
        grouped(m), 0.1, weight_decay=0.1, initial_accumulator_value=0.2
    ),
    "adam": lambda m: optim.Adam(grouped(m), 0.01, (0.8, 0.9), 1e-5, weight_decay=0.1),
    "decoupled adam": lambda m: optim.Adam(
        grouped(m), 0.01, weight_decay=0.1, decoupled_weight_decay=True
    ),
    "fused adamw": lambda m: optim.AdamW(grouped(m), torch.tensor(0.01), fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("layout", [{}, {"replicas": 2, "shard_optimizer": True}])
def test_rules_and_groups(name: str, layout: dict[str, object]) -> None:
    assert_matches(EXACT["frozen and unused"], OPTIMIZERS[name], **layout)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_moves_the_rates_and_the_betas() -> None:
    def run(step: Callable[[nn.Module, optim.Optimizer], Callable[..., float]]) -> nn.Module:
        model, batches = EXACT["plain"]()
        optimizer = optim.AdamW(grouped(model))
        scheduler, take = (
            optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.05], 10),
            step(model, optimizer),
        )
        for batch in batches * 3:
            take(**batch)
            scheduler.step()
        return model

    found = run(lambda model, optimizer: pipeline(model, lambda _: optimizer).step)
    expected = run(lambda model, optimizer: lambda **batch: plain_step(model, optimizer, batch))
    assert_same(found.state_dict(), expected.state_dict())


def by_length(net: Net, x: Tensor) -> Tensor:
    return net.in_turn(net.sometimes(x) if net.uses_it else x)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_parameter_with_no_gradient_waits_with_its_state(replicas: int, tmp_path: str) -> None:
    make = case(lambda: Net(by_length, sometimes=layer(), uses_it=False), points)
    (reference, batches), (model, _) = make(), make()
    plain, pipe = adamw(reference), pipeline(model, adamw, replicas=replicas)
    for at, uses_it in enumerate([False, True, False, False, True, True]):
        if at == 3:
            pipe.save(tmp_path)
            pipe.close()
            model = make()[0]
            pipe = pipeline(model, adamw, stages=3)
            pipe.resume(tmp_path)
        model.uses_it = reference.uses_it = uses_it
        plain_step(reference, plain, batches[at % 3])
        pipe.step(**batches[at % 3])
        assert_same(pipe.state_dict(), reference.state_dict())


def test_edits_and_freezing_between_steps_take_effect() -> None:
    (reference, batches), (model, _) = EXACT["reused module"](), EXACT["reused module"]()
    plain, pipe = adamw(reference), pipeline(model, adamw, replicas=2)
    edits = [
        lambda net: net.layers[0][0].weight.data.clamp_(-0.1, 0.1),
        lambda net: setattr(
            net.layers[1][0].weight, "data", torch.eye(8).to(net.head.weight.device)
        ),
        lambda net: net.head.requires_grad_(False),
        lambda net: net.load_state_dict(EXACT["reused module"]()[0].state_dict()),
        lambda net: net.head.requires_grad_(True),
        lambda net: None,
    ]
    for edit, batch in zip(edits, batches * 2, strict=True):
        plain_step(reference, plain, batch)
        pipe.step(**batch)
        assert_same(pipe.state_dict(), reference.state_dict())
        edit(reference), edit(model)


def stepped(model: nn.Module) -> optim.Optimizer:
    optimizer = optim.Adam(model.parameters())
    plain_step(model, optimizer, points(2, 0))
    return optimizer


def hooked(model: nn.Module) -> optim.Optimizer:
    model.head.bias.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return optim.SGD(model.parameters())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda m: optim.RMSprop(m.parameters()), "RMSprop"),
        (lambda m: type("Mine", (optim.SGD,), {})(m.parameters()), "Mine"),
        (lambda m: optim.AdamW(m.parameters(), amsgrad=True), "amsgrad"),
        (lambda m: optim.SGD(m.parameters(), momentum=0.9, dampening=0.1), "dampening"),
        (lambda m: optim.Adagrad(m.parameters(), lr_decay=0.1), "lr_decay"),
        (lambda m: optim.Adam(m.parameters(), maximize=True), "maximize"),
        (lambda m: optim.SGD([*m.parameters(), nn.Parameter(torch.ones(2))]), "not the model's"),
        (lambda m: optim.SGD(m.double().parameters()), "float64"),
        (stepped, "state from earlier steps"),
        (hooked, "head.bias"),
    ],
)
def test_what_is_missing_is_refused_by_name(make: MakeOptimizer, words: str) -> None:
    with pytest.raises(sternwheel.Unsupported, match=words):
        pipeline(Net(), make)


def test_unfreezing_what_was_frozen_at_the_start_is_refused() -> None:
    model, batches = EXACT["frozen and unused"]()
    with pipeline(model) as pipe:
        pipe.step(**batches[0])
        model.requires_grad_(True)
        with pytest.raises(sternwheel.Unsupported, match=r"layers\.0\.0\.weight"):
            pipe.step(**batches[0])
