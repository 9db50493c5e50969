"""A batch that takes another way than the first is right, or an error that changes nothing."""

from collections.abc import Callable

import pytest
import sternwheel
import torch
import torch.nn.functional as F
from support import assert_same, copied, pipeline, plain_step, sgd
from torch import Tensor, nn
from zoo import LOSSES, WIDTH, Batch, Net, case, errors, layer, points


def is_marked(x: Tensor) -> Tensor:
    return x[:, 0].max() > 50


def marked(samples: slice) -> Batch:
    torch.manual_seed(1)
    batch = points(9, 0)
    batch["x"][samples, 0] = 60
    return batch


class Sometimes(nn.Module):
    """Passes the mark on, and does something else to a batch that has it."""

    def __init__(self, other: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.usual, self.other = layer(), other

    def forward(self, x: Tensor) -> Tensor:
        y = self.usual(x.clamp(max=1))
        return torch.cat([x[:, :1], (self.other(y) if is_marked(x) else y)[:, 1:]], 1)


def train(build: Callable[[], nn.Module], later: Batch, **options: object) -> None:
    (reference, batches), (model, _) = case(build, points)(), case(build, points)()
    plain = sgd(reference)
    with pipeline(model, **options) as pipe:
        for batch in (batches[0], later, batches[1]):
            before = copied(model)
            try:
                loss = pipe.step(**batch)
            except sternwheel.Unsupported:
                assert batch is later
                assert_same(model.state_dict(), before, 0)
                pipe.step(**batches[1])
                plain_step(reference, plain, batches[1])
                assert_same(pipe.state_dict(), reference.state_dict())
                raise
            assert loss == pytest.approx(plain_step(reference, plain, batch), rel=1e-5)
        assert_same(pipe.state_dict(), reference.state_dict(), 1e-4)


def test_a_module_that_the_first_batch_did_not_use_is_trained() -> None:
    train(lambda: Net(block=lambda: Sometimes(layer())), marked(slice(None)))
    body = lambda net, x: net.rare(net.in_turn(x)) if is_marked(x) else net.in_turn(x)
    train(lambda: Net(body, rare=layer()), marked(slice(None)), stages=3)


def test_a_second_term_is_counted_when_it_first_appears() -> None:
    def loss(_: Net, logits: Tensor, y: Tensor) -> Tensor:
        rare = y == -100
        return F.cross_entropy(logits, y) + (logits[rare].pow(2).mean() if rare.any() else 0)

    later = marked(slice(0))
    later["y"][[4, 7, 8]] = -100
    train(lambda: Net(loss=loss), later)


def test_an_early_return_is_right() -> None:
    def body(net: Net, x: Tensor) -> Tensor:
        return net.layers[3](net.layers[0](x)) if is_marked(x) else net.in_turn(x)

    train(lambda: Net(body), marked(slice(None)), stages=3, cut=["layers.1", "layers.2"])


@pytest.mark.parametrize(
    "other",
    [
        lambda y: y - y.mean(0),
        lambda y: y.roll(1, 0),
        nn.BatchNorm1d(WIDTH),
        lambda y: y.softmax(0),
    ],
)
def test_mixing_inside_a_block_is_refused_when_it_first_happens(
    other: Callable[[Tensor], Tensor],
) -> None:
    import copy

    with pytest.raises(sternwheel.Unsupported, match="whole batch"):
        train(lambda: Net(block=lambda: Sometimes(copy.deepcopy(other))), marked(slice(None)))


@pytest.mark.parametrize("replicas", [1, 3])
def test_all_microbatches_take_the_branch_of_the_whole_batch(replicas: int) -> None:
    train(lambda: Net(block=lambda: Sometimes(torch.neg)), marked(slice(4, 5)), replicas=replicas)


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: x.abs().max().clamp(min=10),
        lambda x: max(10, x.abs().max().item()),
        lambda x: 100 if x.max().item() > 50 else 1,
    ],
)
def test_a_maximum_that_only_a_later_batch_feels(scale: Callable[[Tensor], float]) -> None:
    train(lambda: Net(lambda net, x: net.in_turn(x / scale(x))), marked(slice(8, 9)))


def test_a_branch_on_anything_else_is_refused_though_both_ways_have_been_checked() -> None:
    body = lambda net, x: -net.in_turn(x.tanh()) if x.norm() > 50 else net.in_turn(x.tanh())
    model, batches = case(lambda: Net(body), points)()
    with pipeline(model) as pipe:
        pipe.step(**batches[0])
        pipe.step(**marked(slice(None)))
        with pytest.raises(sternwheel.Unsupported, match="whole batch"):
            pipe.step(**marked(slice(8, 9)))


def test_a_buffer_that_only_a_later_batch_moves_is_refused() -> None:
    def body(net: Net, x: Tensor) -> Tensor:
        net.peak.copy_(torch.maximum(net.peak, x.max()))
        return net.in_turn(x)

    with pytest.raises(sternwheel.Unsupported, match="`peak`"):
        train(lambda: Net(body, peak=torch.tensor(9.0)), marked(slice(8, 9)))


@pytest.mark.parametrize("name", ["sum over a floored length", "sum of all over a count of some"])
def test_a_microbatch_whose_count_is_zero_comes_later(name: str) -> None:
    later = marked(slice(0))
    later["y"][:6] = -100
    train(lambda: Net(loss=LOSSES[name]), later)


def test_a_term_is_checked_when_its_weight_leaves_zero() -> None:
    loss = lambda net, z, y: F.cross_entropy(z, y) + net.weight * (z @ z.T).mean()
    model, batches = case(lambda: Net(loss=loss, weight=0.0), points)()
    with pipeline(model) as pipe:
        pipe.step(**batches[0])
        model.weight = 0.5
        with pytest.raises(sternwheel.Unsupported, match="whole batch"):
            pipe.step(**batches[0])


def test_a_counter_that_the_caller_starts_later() -> None:
    def body(net: Net, x: Tensor) -> Tensor:
        net.calls += net.pace
        return net.in_turn(x * 0.5**net.calls)

    make = case(lambda: Net(body, calls=0, pace=0), points)
    (reference, batches), (model, _) = make(), make()
    plain, pipe = sgd(reference), pipeline(model)
    for batch in batches:
        assert pipe.step(**batch) == pytest.approx(plain_step(reference, plain, batch), abs=1e-6)
        model.pace = reference.pace = 1
    assert model.calls == 2


def test_a_weight_of_another_stage_is_named() -> None:
    def body(net: Net, x: Tensor) -> Tensor:
        return net.in_turn(x) @ net.layers[0][0].weight if is_marked(x) else net.in_turn(x)

    with pytest.raises(sternwheel.Unsupported, match=r"layers\.0\.0\.weight"):
        train(lambda: Net(body), marked(slice(None)), cut=["layers.2"])


def test_a_tensor_that_only_a_later_batch_needs_gets_across() -> None:
    def body(net: Net, x: Tensor) -> Tensor:
        first = net.layers[0](x)
        y = net.layers[3](net.layers[2](net.layers[1](first)))
        return y + first if is_marked(x) else y

    train(lambda: Net(body), marked(slice(None)), cut=["layers.2"])


def test_a_first_batch_with_no_label_hides_nothing() -> None:
    loss = lambda _, z, y: (errors(z, y) * z.softmax(0)[:, 0].detach()).sum()
    model, batches = case(lambda: Net(loss=loss), points)()
    with pipeline(model) as pipe, pytest.raises(sternwheel.Unsupported, match="softmax"):
        pipe.step(x=batches[0]["x"], y=torch.full((9,), -100))
        pipe.step(**batches[0])


def test_a_batch_that_scores_nothing_changes_nothing() -> None:
    model, batches = case(Net, points)()
    before = copied(model)
    with pipeline(model) as pipe:
        assert torch.tensor(pipe.step(x=batches[0]["x"], y=torch.full((9,), -100))).isnan()
        assert_same(pipe.state_dict(), before, 0)


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_tiny_batches(samples: int) -> None:
    train(Net, points(samples, 0), replicas=2)


class Varied(Net):
    def forward(
        self, inputs: dict[str, Tensor], names: list[str], table: Tensor, scale: float
    ) -> Tensor:
        lengths = torch.tensor([len(name) for name in names], device=table.device)
        return scale * super().forward(inputs["x"] * table[0, 0] * lengths[:, None], inputs["y"])


def test_what_is_not_by_sample_goes_to_every_microbatch() -> None:
    (reference, _), (model, _) = case(Varied, points)(), case(Varied, points)()
    plain, pipe = sgd(reference), pipeline(model)
    for samples in (9, 5, 6):
        names = ["n" * (at % 3) for at in range(samples)]
        batch = {
            "inputs": points(samples, 0),
            "names": names,
            "table": torch.rand(5, 2),
            "scale": 0.5,
        }
        assert pipe.step(**batch) == pytest.approx(plain_step(reference, plain, batch), abs=1e-5)
    assert_same(pipe.state_dict(), reference.state_dict())
