"""What the caller, or the forward pass, does to a model is taken over or refused. It is never lost."""

import functools
import math
from pathlib import Path

import pytest
import sternwheel
import torch
from support import adamw, assert_matches, assert_same, copied, pipeline, plain_step, sgd
from torch import Tensor, nn
from zoo import EXACT, MIXING, WIDTH, Net, case, points


def test_a_forward_pass_may_not_assign_to_a_parameter() -> None:
    def body(net: Net, x: Tensor) -> Tensor:
        net.head.weight.data = net.head.weight.data.clamp(-9, 9)
        return net.in_turn(x)

    model, batches = case(lambda: Net(body), points)()
    with pytest.raises(sternwheel.Unsupported, match="changes the parameter `head.weight`"):
        pipeline(model).step(**batches[0])


def test_two_parameters_with_one_memory_are_refused() -> None:
    model = Net()
    model.layers[3][0].weight.data = model.layers[0][0].weight.data
    with pytest.raises(sternwheel.Unsupported, match="share their memory"):
        pipeline(model)


def writes_behind_a_view(net: Net, x: Tensor) -> Tensor:
    whole = net.layers[0](x) * 1
    view = whole[:, :1]
    y = net.layers[2](net.layers[1](x))
    whole += 1
    return net.layers[3](y + whole + view)


def hooks_late(net: Net, x: Tensor) -> Tensor:
    first = net.layers[0](x)
    y = net.layers[2](net.layers[1](first))
    if first.requires_grad:
        first.register_hook(torch.neg)
    return net.layers[3](y + first)


@pytest.mark.parametrize("body", [writes_behind_a_view, hooks_late])
def test_no_cut_parts_a_tensor_from_its_view_or_hook(body: object) -> None:
    make = case(lambda: Net(body), points)
    assert_matches(make)
    model, batches = make()
    with pytest.raises(ValueError, match="gets a hook or is changed through a view"):
        pipeline(model, cut=["layers.2"]).step(**batches[0])


def test_a_function_with_a_cache() -> None:
    @functools.cache
    def offset(samples: int, device: torch.device) -> Tensor:
        return torch.arange(WIDTH, device=device).expand(samples, -1) / WIDTH

    def make() -> object:
        offset.cache_clear()
        return case(lambda: Net(lambda net, x: net.in_turn(x + offset(len(x), x.device))), points)()

    assert_matches(make)


def test_an_evaluation_ends_with_a_call_of_train() -> None:
    modes = []

    class Noting(nn.Linear):
        def train(self, mode: bool = True) -> nn.Module:
            modes.append(mode)
            return super().train(mode)

    model, batches = case(lambda: Net(spare=Noting(1, 1)), points)()
    pipeline(model).evaluate(**batches[0])
    assert modes[-2:] == [False, True]


def test_two_pipelines_take_turns_on_one_model() -> None:
    parts = [lambda net: sgd(net.layers), lambda net: sgd(net.head)]
    (reference, batches), (model, _) = EXACT["plain"](), EXACT["plain"]()
    pipes = [pipeline(model, part, device="cpu") for part in parts]
    for turn, batch in enumerate(batches * 2):
        plain_step(reference, parts[turn % 2](reference), batch)
        pipes[turn % 2].step(**batch)
    assert_same(model.state_dict(), reference.state_dict())


def test_edits_in_sixteen_bits() -> None:
    model, batches = EXACT["plain"]()
    model.head.requires_grad_(False)
    with pipeline(model, precision="bf16") as pipe:
        pipe.step(**batches[0])
        for parameter in model.head.parameters():
            parameter.zero_()
        assert pipe.evaluate(**batches[0]) == pytest.approx(math.log(4), abs=1e-2)
        model.layers[0][0].bias.data.zero_()
        with pytest.raises(sternwheel.Unsupported, match="master"):
            pipe.step(**batches[0])
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def test_a_refusal_in_sixteen_bits_rounds_no_weight() -> None:
    model, batches = MIXING["contrastive"][0]()
    before = copied(model)
    with pytest.raises(sternwheel.Unsupported):
        pipeline(model, precision="bf16").step(**batches[0])
    assert_same(model.state_dict(), before, 0)


def test_changes_to_the_optimizer_that_would_be_lost() -> None:
    model, batches = EXACT["plain"]()
    used, optimizer = adamw(model), adamw(model)
    plain_step(model, used, batches[0])
    with pipeline(model, lambda _: optimizer) as pipe:
        optimizer.param_groups[0]["params"].pop()
        with pytest.raises(sternwheel.Unsupported, match="`head.bias` has left"):
            pipe.step(**batches[0])
        optimizer.param_groups[0]["params"].append(model.head.bias)
        optimizer.load_state_dict(used.state_dict())
        with pytest.raises(sternwheel.Unsupported, match="state from earlier steps"):
            pipe.step(**batches[0])


def test_edits_around_checkpoints(tmp_path: Path) -> None:
    (reference, batches), (model, _) = EXACT["plain"](), EXACT["plain"]()
    with pipeline(model) as pipe:
        pipe.save(tmp_path / "early")
        for each in (model, reference):
            nn.init.zeros_(each.head.bias)
        pipe.step(**batches[0])
        plain_step(reference, sgd(reference), batches[0])
        assert_same(pipe.state_dict(), reference.state_dict())
        pipe.save(tmp_path / "later")
        pipe.evaluate(**batches[0])
        pipe.save(tmp_path / "later")
        nn.init.zeros_(model.head.bias)
        with pytest.raises(ValueError, match="before the model was edited"):
            pipe.save(tmp_path / "later")
    with pipeline(model) as pipe:
        pipe.resume(tmp_path / "later")
        nn.init.zeros_(model.head.bias)
        with pytest.raises(sternwheel.Unsupported, match="edited since `resume`"):
            pipe.step(**batches[0])


@pytest.mark.parametrize("name", ["counters", "counters in a dict, a helper and a plain tensor"])
def test_a_checkpoint_has_the_counters(name: str, tmp_path: Path) -> None:
    model, batches = EXACT[name]()
    with pipeline(model) as pipe:
        pipe.step(**batches[0])
        pipe.save(tmp_path)
        expected = pipe.step(**batches[1])
    with pipeline(EXACT[name]()[0]) as pipe:
        pipe.resume(tmp_path)
        assert pipe.step(**batches[1]) == pytest.approx(expected, abs=1e-6)
