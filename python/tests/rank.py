"""A training script, which the tests run alone and under launchers: `rank.py TASK FOLDER`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import sternwheel
import torch
from support import adamw, assert_matches, assert_same, pipeline, plain_step, sgd
from test_later_batches import Sometimes, marked, train
from test_library import Breakable
from zoo import EXACT, MIXING, Net, case, layer, points

task, folder = sys.argv[1], Path(sys.argv[2])
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def matches() -> None:
    for name in ("reused module", "two means", "counters", "sparse, tied and recurrent"):
        assert_matches(EXACT[name])
    assert_matches(
        EXACT["reused module"], adamw, schedule="zb-v", clip_norm=0.2, shard_optimizer=True
    )
    train(lambda: Net(block=lambda: Sometimes(layer())), marked(slice(None)))


def on_meta() -> None:
    reference, batches = EXACT["gpt2"]()
    reference.save_pretrained(folder / str(rank))
    with torch.device("meta"):
        model = type(reference)(reference.config)
    plain = sgd(reference)
    with pipeline(model, weights=folder / str(rank)) as pipe:
        for batch in batches:
            assert pipe.step(**batch) == pytest.approx(
                plain_step(reference, plain, batch), abs=1e-5
            )
        assert model.transformer.wpe.weight.is_meta == (rank > 0)
        assert_same(pipe.state_dict(), reference.state_dict())


def branches(net: Net, x: torch.Tensor) -> torch.Tensor:
    return -net.in_turn(x.tanh()) if x.norm() > 50 else net.in_turn(x.tanh())


def unseeded() -> None:
    models = []
    for seed in (0, rank):
        torch.manual_seed(seed)
        models.append(Net())
    (reference, model), batch = models, EXACT["plain"]()[1][0]
    with pipeline(model, cut=["layers.2"]) as pipe:
        expected = plain_step(reference, sgd(reference), batch)
        assert pipe.step(**batch) == pytest.approx(expected, abs=1e-5)
        remote = model.layers[0 if rank else 3][0].bias
        with pytest.raises(sternwheel.Unsupported, match="another rank"):
            torch.zeros(len(remote)).add_(remote.data)
    assert_same(model.state_dict(), reference.state_dict())


def refusals() -> None:
    model, batches = MIXING["batch norm"][0]()
    with pipeline(model) as pipe, pytest.raises(sternwheel.Unsupported, match="batch_norm"):
        pipe.step(**batches[0])
    model, batches = case(Breakable, points)()
    with pipeline(model, cut=["layers.2"]) as pipe:
        faults = torch.zeros(9, 4)
        pipe.step(**batches[0], fault=faults)
        with pytest.raises(ValueError, match="differ|another batch"):
            pipe.step(x=batches[0]["x"] + rank, y=batches[0]["y"], fault=faults)
        faults[8, 3] = 1
        with pytest.raises(KeyError if rank else RuntimeError, match="microbatch 2 on stage 1"):
            pipe.step(**batches[0], fault=faults)
        pipe.save(folder)
    with pipeline(case(lambda: Net(branches), points)()[0], stages=1, microbatches=1) as pipe:
        pipe.step(**batches[0])
        pipe.step(**marked(slice(None)))
        with pytest.raises(sternwheel.Unsupported, match="whole batch"):
            pipe.step(**marked(slice(8, 9)))


def resumes() -> None:
    """The last rank is killed in step 4, unless there is a checkpoint."""
    (reference, batches), (model, _) = EXACT["reused module"](), EXACT["reused module"]()
    plain, pipe = adamw(reference), pipeline(model, adamw, stages=max(ranks, 2))
    first = pipe.resume(folder)
    for step, batch in enumerate(batches * 2):
        plain_step(reference, plain, batch)
        if (first, step, rank) == (0, 3, ranks - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        if step >= first:
            pipe.step(**batch)
            pipe.save(folder)
    assert first == 3
    assert_same(pipe.state_dict(), reference.state_dict())


def interrupted() -> None:
    waits = threading.Event()

    def body(net: Net, x: torch.Tensor) -> torch.Tensor:
        for each in net.layers:
            x = each(x)
            if waits.is_set():
                time.sleep(0.5)
        return x

    (reference, batches), (model, _) = EXACT["plain"](), case(lambda: Net(body), points)()
    plain, pipe = adamw(reference), pipeline(model, adamw, microbatches=9)
    pipe.step(**batches[0])
    waits.set()
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT if rank == 0 else 0]).start()
    with pytest.raises(KeyboardInterrupt):
        pipe.step(**batches[0])
    waits.clear()
    pipe.save(folder)
    assert pipe.steps == 1
    pipe.step(**batches[1])
    for batch in batches[:2]:
        plain_step(reference, plain, batch)
    assert_same(pipe.state_dict(), reference.state_dict())
    # It stays open as the interpreter exits.
    globals()["kept"] = pipe


globals()[task]()
print(f"{task} is done")
