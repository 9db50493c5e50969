"""Every model of the zoo gives plain PyTorch's weights, or is refused."""

import math

import pytest
import sternwheel
import torch
from support import adamw, assert_matches, assert_same, copied, pipeline
from zoo import EXACT, MIXING, WAYS

SCHEDULES = ["gpipe", "interleaved", "zb-h1", "zb-v", "dualpipe-v"]
SAMPLE = [
    "gpt2",
    "mt5",
    "lora with checkpoints",
    "reused module",
    "two means",
    "reentrant checkpoint",
    "experts",
]


@pytest.mark.parametrize("name", EXACT)
def test_two_stages(name: str) -> None:
    assert_matches(EXACT[name])


@pytest.mark.parametrize("name", EXACT)
def test_three_stages_in_two_replicas(name: str) -> None:
    assert_matches(EXACT[name], stages=3, replicas=2, microbatches=2)


@pytest.mark.parametrize(
    "name",
    [name for name in WAYS if name not in ("checkpointed segments", "custom function in numpy")],
)
def test_a_cut_before_every_layer(name: str) -> None:
    assert_matches(EXACT[name], stages=5, cut=["layers.1", "layers.2", "layers.3", "head"])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", SAMPLE)
def test_every_schedule_with_adamw_and_clipping(name: str, schedule: str) -> None:
    assert_matches(EXACT[name], adamw, schedule=schedule, clip_norm=0.2, microbatches=4)


@pytest.mark.parametrize("name", MIXING)
def test_mixing_samples_is_refused_by_name_unless_it_is_accepted(name: str) -> None:
    make, words = MIXING[name]
    model, batches = make()
    before = copied(model)
    with pipeline(model) as pipe, pytest.raises(sternwheel.Unsupported, match=words):
        pipe.step(**batches[0])
    assert_same(model.state_dict(), before, 0)

    with pipeline(model, exact=False) as pipe:
        assert all(math.isfinite(pipe.step(**batch)) for batch in batches)
    assert not torch.equal(model.head.weight, before["head.weight"])


@pytest.mark.parametrize("name", MIXING)
def test_one_microbatch_is_exact_whatever_mixes(name: str) -> None:
    assert_matches(MIXING[name][0], microbatches=1)


def test_batch_norm_keeps_the_statistics_of_its_microbatches() -> None:
    (reference, batches), (model, _) = MIXING["batch norm"][0](), MIXING["batch norm"][0]()
    x, y = batches[0].values()
    losses = [reference(*part) for part in zip(x.chunk(3), y.chunk(3), strict=True)]
    (sum(losses) / 3).backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    with pipeline(model, exact=False) as pipe:
        pipe.step(x, y)
        assert_same(pipe.state_dict(), reference.state_dict())


def test_zero_bubble_schedules_do_postpone(monkeypatch: pytest.MonkeyPatch) -> None:
    from sternwheel.section import Section

    postponed, original = [], Section.backward_weights

    def counting(self: Section, piece: int) -> object:
        postponed.append(len(self.stashes[piece].products))
        return original(self, piece)

    monkeypatch.setattr(Section, "backward_weights", counting)
    assert_matches(EXACT["gpt2"], schedule="zb-h1")
    assert postponed and min(postponed) >= 4
