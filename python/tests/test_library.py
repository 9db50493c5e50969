"""Dropout, precision, checkpoints, weights on `meta`, and what a Python programmer expects of errors."""

import json
import math
import random
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import sternwheel
import torch
from safetensors.torch import save_file
from support import DEVICE, adamw, assert_same, copied, pipeline, plain_step, sgd
from torch import Tensor, nn
from zoo import (
    DECODER,
    EXACT,
    MIXING,
    WIDTH,
    Net,
    case,
    checkpointed,
    drops_layers,
    of_transformers,
    points,
    texts,
)


def with_dropout() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3), nn.Tanh())


def trained(build: object, **options: object) -> dict[str, Tensor]:
    model, batches = case(build, points)()
    torch.manual_seed(options.pop("seed", 0))
    states = torch.get_rng_state(), random.getstate()
    with pipeline(model, **options) as pipe:
        for batch in batches * 2:
            pipe.step(**batch)
        assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
        return pipe.state_dict()


@pytest.mark.parametrize("build", [lambda: Net(block=with_dropout), lambda: Net(drops_layers)])
def test_random_numbers_follow_the_seed_and_not_the_layout(build: object) -> None:
    alone = trained(build, stages=1)
    assert_same(trained(build, stages=3), alone, 1e-6)
    assert_same(trained(build, schedule="zb-v"), alone, 1e-6)
    assert not torch.allclose(
        trained(build, seed=1)["head.weight"], alone["head.weight"], atol=1e-4
    )


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_block_draws_the_same_mask_again(is_reentrant: bool) -> None:
    found = trained(
        lambda: Net(checkpointed(use_reentrant=is_reentrant), block=with_dropout), stages=3
    )
    assert_same(found, trained(lambda: Net(block=with_dropout)), 1e-6)


def test_every_microbatch_and_step_has_a_mask_of_its_own() -> None:
    masks, model = [], Net(block=with_dropout)
    model.layers[0][1].register_forward_hook(lambda _m, _x, y: masks.append(str(y.ne(0).tolist())))
    with pipeline(model, stages=1) as pipe:
        for step in range(3):
            masks[:] = masks if step > 1 else []
            pipe.step(x=torch.ones(12, WIDTH), y=torch.zeros(12, dtype=torch.long))
    assert len(set(masks)) == len(masks) == 6


@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed", "bf16", "fp16", "ambient"])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_sixteen_bits_follow_autocast(precision: str, schedule: str) -> None:
    (reference, batches), (model, _) = EXACT["gpt2"](), EXACT["gpt2"]()
    start, plain = copied(model), sgd(reference)
    options = {} if precision == "ambient" else {"precision": precision}
    with pipeline(model, schedule=schedule, replicas=2, allreduce="fp16", **options) as pipe:
        for batch in batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "ambient"):
                loss = pipe.step(**batch)
            assert loss == pytest.approx(plain_step(reference, plain, batch), abs=0.02)
    moved = [
        torch.cat([(x.state_dict()[k] - start[k]).flatten() for k in start])
        for x in (model, reference)
    ]
    assert 1e-5 < (moved[0] - moved[1]).norm() / moved[1].norm() < 0.05
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_model_in_bfloat16_keeps_updates_below_its_precision() -> None:
    (reference, batches), (model, _) = EXACT["plain"](), EXACT["plain"]()
    reference, model, start = reference.bfloat16().float(), model.bfloat16(), copied(model)
    plain = torch.optim.SGD(reference.parameters(), 2e-4)
    with pipeline(model, lambda m: torch.optim.SGD(m.parameters(), 2e-4), microbatches=2) as pipe:
        for _ in range(200):
            pipe.step(x=batches[0]["x"].bfloat16(), y=batches[0]["y"])
            plain_step(reference, plain, batches[0])
    assert (reference.head.bias - start["head.bias"]).abs().max() > 4e-3
    torch.testing.assert_close(model.head.bias.float(), reference.head.bias, rtol=0, atol=1.5e-3)


@pytest.mark.parametrize(
    "make",
    [
        EXACT["gpt2"],
        EXACT["lora with checkpoints"],
        MIXING["batch norm"][0],
        case(lambda: Net(block=with_dropout), points),
    ],
)
def test_a_checkpoint_resumes_on_other_stages(make: object, tmp_path: Path) -> None:
    model, batches = make()
    with pipeline(model, adamw, exact=False) as pipe:
        assert pipe.resume(tmp_path / "a") == 0
        for batch, folder in zip(batches, "aba", strict=True):
            pipe.step(**batch)
            pipe.save(tmp_path / folder)
        saved, losses = pipe.state_dict(), [pipe.step(**batch) for batch in batches]
        expected = pipe.state_dict()
        assert pipe.resume(tmp_path / "a") == 3
        assert [pipe.step(**batch) for batch in batches] == losses

    torch.manual_seed(99)
    model = make()[0]
    for tensor in model.state_dict().values():
        tensor.zero_()
    with pipeline(model, adamw, stages=3, exact=False) as pipe:
        assert pipe.resume(tmp_path / "a") == 3
        assert_same(pipe.state_dict(), saved, 0)
        assert [pipe.step(**batch) for batch in batches] == pytest.approx(losses, abs=1e-5)
        assert_same(pipe.state_dict(), expected)
        pipe.save(tmp_path / "a", keep=1)
    assert [path.name.lstrip("step-0") for path in (tmp_path / "a").glob("step-*")] == ["6"]


def test_a_checkpoint_of_something_else_is_refused(tmp_path: Path) -> None:
    with pipeline(Net(), adamw) as pipe:
        pipe.save(tmp_path)
        pipe.step(**points(4, 0))
        pipe.save(tmp_path)
    model = Net(spare=nn.Linear(1, 1))
    before = copied(model)
    with pipeline(model, adamw) as pipe, pytest.raises(ValueError, match="spare.bias"):
        pipe.resume(tmp_path)
    assert_same(model.state_dict(), before, 0)
    with pipeline(Net()) as pipe, pytest.raises(ValueError, match="adam"):
        pipe.resume(tmp_path)
        pipe.step(**points(4, 0))
    with pipeline(Net()) as pipe, pytest.raises(OSError, match="not resumed from"):
        pipe.save(tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "mistral", "mt5"])
def test_a_model_on_meta_is_loaded_from_shards(name: str, tmp_path: Path) -> None:
    reference, batches = EXACT[name]()
    reference.save_pretrained(tmp_path, max_shard_size="8KB")
    with torch.device("meta"):
        model = type(reference)(reference.config)
    plain = sgd(reference)
    with pipeline(model, weights=tmp_path) as pipe:
        assert_same(pipe.state_dict(), reference.state_dict(), 0)
        for batch in batches:
            assert pipe.step(**batch) == pytest.approx(
                plain_step(reference, plain, batch), abs=1e-5
            )
        model.save_pretrained(tmp_path / "tuned")
    assert_same(
        type(reference).from_pretrained(tmp_path / "tuned").state_dict(), reference.state_dict()
    )


def test_files_that_do_not_fit_are_refused(tmp_path: Path) -> None:
    def on_meta(**parts: object) -> nn.Module:
        return Net(**parts).to("meta")

    with pytest.raises(FileNotFoundError, match="no safetensors"):
        pipeline(on_meta(), weights=tmp_path)
    with pytest.raises(ValueError, match="weights=FOLDER"):
        pipeline(on_meta()).step(**points(4, 0))
    save_file(Net().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="has no `spare.weight`"):
        pipeline(on_meta(spare=nn.Linear(1, 1)), weights=tmp_path)
    with pytest.raises(ValueError, match=r"`head.weight` is \[4, 8\]"):
        pipeline(on_meta(head=nn.Linear(1, 1)), weights=tmp_path)
    with pytest.raises(sternwheel.Unsupported, match="table"):
        pipeline(on_meta(table=torch.ones(3)), weights=tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"half")
    with pytest.raises(OSError, match="not a whole"):
        pipeline(on_meta(), weights=tmp_path)


class Breaks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor, fault: Tensor) -> Tensor:
        ctx.fault = int(max(fault.tolist()))
        if ctx.fault == 1:
            raise KeyError("forward")
        return x + (math.inf if ctx.fault == 3 else 0)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.fault == 2:
            raise KeyError("backward")
        return gradient, None


class Breakable(Net):
    def forward(self, x: Tensor, y: Tensor, fault: Tensor) -> Tensor:
        for at, each in enumerate(self.layers):
            x = Breaks.apply(each(x), fault[:, at])
        return self.loss(self, self.head(x), y)


@pytest.mark.parametrize(("fault", "action"), [(1, "forward"), (2, "backward")])
@pytest.mark.parametrize(("layer", "stage"), [(0, 0), (3, 1)])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_an_exception_comes_back_and_costs_nothing(
    fault: int, action: str, layer: int, stage: int, schedule: str
) -> None:
    (reference, batches), (model, _) = case(Breakable, points)(), case(Breakable, points)()
    batch, faults = batches[0], torch.zeros(9, 4)
    plain, pipe = adamw(reference), pipeline(model, adamw, cut=["layers.2"], schedule=schedule)
    for _ in range(2):
        pipe.step(**batch, fault=torch.zeros(9, 4))
        plain_step(reference, plain, batch | {"fault": torch.zeros(9, 4)})
        faults[7, layer] = fault
        with pytest.raises(
            KeyError, match=f"{action} pass of microbatch 2 on stage {stage}"
        ) as raised:
            pipe.step(**batch, fault=faults)
        assert f'raise KeyError("{action}")' in "".join(traceback.format_exception(raised.value))
    assert pipe.steps == 2
    assert_same(pipe.state_dict(), reference.state_dict())


def test_a_loss_that_is_not_finite_changes_nothing() -> None:
    model, batches = case(Breakable, points)()
    with pipeline(model) as pipe:
        pipe.step(**batches[0], fault=torch.zeros(9, 4))
        before = pipe.state_dict()
        with pytest.raises(FloatingPointError, match="microbatch 0"):
            pipe.step(**batches[0], fault=torch.full((9, 4), 3))
        with pytest.raises(KeyError, match="stage 0"):
            pipe.evaluate(**batches[0], fault=torch.zeros(9, 4))
            pipe.evaluate(**batches[0], fault=torch.ones(9, 4))
        assert_same(pipe.state_dict(), before, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schedule": "fast"}, "schedule: it must be one of"),
        ({"stages": 0}, "stages: it must be"),
        ({"microbatches": 2.5}, "microbatches: it must be"),
        ({"precision": "half"}, "precision"),
        ({"clip_norm": -1}, "clip_norm"),
        ({"cut": ["layers.9"]}, "no module `layers.9`"),
        ({"cut": ["layers.1", "layers.2"]}, "it makes 3 sections"),
        ({"cut": ["layers.2", "layers.1"], "stages": 3}, "order"),
        ({"cut": ["spare"]}, "does not call `spare`"),
    ],
)
def test_bad_settings_are_named(options: dict[str, object], words: str) -> None:
    with pytest.raises(ValueError, match=words):
        pipeline(Net(spare=nn.Linear(1, 1)), **options).step(**points(4, 0))


GLOBAL = Net()


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Net(loss=lambda _, logits, y: logits), "one number"),
        (Net(lambda net, x: net.in_turn(x) * net.head.bias.data.clamp_(min=0)[0]), "head.bias"),
        (Net(block=lambda: torch.compile(nn.Linear(WIDTH, WIDTH))), "layers.0"),
        (GLOBAL, "through a global"),
    ],
)
def test_models_that_cannot_be_cut_are_refused(model: nn.Module, words: str) -> None:
    GLOBAL.body = lambda net, x: GLOBAL.layers[0](net.in_turn(x))
    before = copied(model)
    with pytest.raises(sternwheel.Unsupported, match=words):
        pipeline(model).step(**points(9, 0))
    assert_same(model.state_dict(), before, 0)


def test_a_named_cut_is_kept_and_a_trace_is_written(tmp_path: Path) -> None:
    model = of_transformers("LlamaForCausalLM", **DECODER)()
    with pipeline(
        model, stages=None, cut=["model.layers", "model.layers.1.mlp"], trace=tmp_path / "t"
    ) as pipe:
        pipe.step(**texts(6, 5))
        assert pipe.cut == ["model.layers.0", "model.layers.1.mlp"]
        assert "3 stages" in repr(pipe)
    assert len(json.loads((tmp_path / "t").read_text())["traceEvents"]) > 18
    with pytest.raises(RuntimeError, match="closed"):
        pipe.step(**texts(6, 5))


def test_the_automatic_cut_follows_the_time() -> None:
    widths = [WIDTH, 2048, 2048, 2048, WIDTH, *[WIDTH] * 12]
    model = Net()
    model.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
    with pipeline(model) as pipe:
        pipe.step(**points(384, 0))
        assert pipe.cut == ["layers.2"]


def test_the_command_comes_with_the_package() -> None:
    command = Path(sys.executable).with_name("sternwheel")
    assert "[model]" in subprocess.check_output([command, "init", "mnist"], text=True)
    assert (
        subprocess.run([command, "init", "nothing"], capture_output=True, check=False).returncode
        == 2
    )
