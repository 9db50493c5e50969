"""Time one workload in one PyTorch layout, and print one JSON line.

Layouts: single2 (one process, two threads, the whole batch at once), dp2 (two replicas) and pp2
(two pipeline stages) on the CPU, and cuda (one GPU, the whole batch at once). Everything
is true float32 unless --precision says otherwise, and ranks talk over gloo on loopback. The layouts
sternwheel and sternwheel-processes put the same model through the Python package, on two stages.

PyTorch gets its best settings: fused optimizers, fused attention, channels-last convolutions, and
an allocator that keeps freed memory. Do not weaken them.
"""

import argparse
import gzip
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

MNIST = Path(__file__).resolve().parent.parent / "data/mnist-sample"
# A rehearsal has no card, so the same code runs on the CPU, with a small model.
GPU = "cpu" if os.environ.get("STERNWHEEL_REHEARSAL") else "cuda"

# Processes, and threads in each.
LAYOUTS = {"single2": (1, 2), "dp2": (2, 1), "pp2": (2, 1), "cuda": (1, 2)}
LAYOUTS |= {"sternwheel": (1, 2), "sternwheel-processes": (2, 1)}

Step = Callable[[Tensor, Tensor], object]


@dataclass
class Workload:
    layers: list[nn.Module]
    optimizers: Callable[[list[nn.Parameter]], list[torch.optim.Optimizer]]
    batches: list[tuple[Tensor, Tensor]]
    microbatches: int
    cuts: dict[str, list[int]]  # for each schedule, the layers at which later stages start
    tied: nn.Parameter | None = None  # what both the first layer and the last read


def mlp_tiny() -> Workload:
    return Workload(
        [nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)],
        lambda parameters: [torch.optim.SGD(parameters, lr=0.1, fused=True)],
        [(x, (x[:, 0] * x[:, 1] > 0).long()) for x in torch.randn(32, 64, 32)],
        microbatches=8,
        cuts={"1f1b": [3], "zbv": [2, 3, 4]},
    )


class Permute(nn.Module):
    """gloo sends only contiguous tensors, so channels-last crosses a stage as plain NHWC."""

    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(*self.axes)


def mnist_cnn() -> Workload:
    def read(name: str, header: int, count: int) -> Tensor:
        data = gzip.decompress((MNIST / name).read_bytes())[header : header + count]
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def block(channels: int, filters: int) -> nn.Module:
        body = [nn.Conv2d(channels, filters, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        layers = nn.Sequential(Permute(0, 3, 1, 2), *body, Permute(0, 2, 3, 1))
        return layers.to(memory_format=torch.channels_last)

    images = read("train-images-idx3-ubyte.gz", 16, 23 * 256 * 784).view(23, 256, 28, 28, 1) / 255.0
    labels = read("train-labels-idx1-ubyte.gz", 8, 23 * 256).view(23, 256).long()
    return Workload(
        [block(1, 20), block(20, 50), nn.Flatten(), nn.Linear(800, 10)],
        lambda parameters: [torch.optim.SGD(parameters, lr=0.01, momentum=0.9, fused=True)],
        list(zip(images, labels, strict=True)),
        microbatches=8,
        cuts={"1f1b": [1], "zbv": [1, 2, 3]},
    )


def sparse_embed() -> Workload:
    rows = 1_000_000

    def optimizers(parameters: list[nn.Parameter]) -> list[torch.optim.Optimizer]:
        # The fused kernel takes no sparse gradient, and not every release has one for a GPU.
        table = [p for p in parameters if len(p) == rows]
        dense = [p for p in parameters if len(p) != rows]
        fuses = parameters[0].is_cpu
        return [
            torch.optim.Adagrad(group, lr=0.01, fused=(fuses and group is dense) or None)
            for group in (table, dense)
            if group
        ]

    lookup = nn.Sequential(nn.Embedding(rows, 64, sparse=True), nn.Flatten())
    return Workload(
        [lookup, nn.Linear(26 * 64, 256), nn.ReLU(), nn.Linear(256, 2)],
        optimizers,
        [(ids, ids[:, 0] % 2) for ids in torch.randint(rows, (64, 512, 26))],
        microbatches=4,
        cuts={"1f1b": [1], "zbv": [1, 2, 3]},
    )


class Embed(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.wte = nn.Embedding(vocabulary, width)
        self.wpe = nn.Parameter(0.02 * torch.randn(context, width))
        nn.init.normal_(self.wte.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        return self.wte(ids) + self.wpe[: ids.shape[1]]


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.first, self.second = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.first(self.norm(x)).chunk(3, -1)
        heads = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts)
        attended = scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.second(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.first, self.second = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(gelu(self.first(self.norm(x)), approximate="tanh"))


def gpt(embed: Embed, layers: int, batch: tuple[int, int], cuts: dict[str, list[int]]) -> Workload:
    """The embedding, two half-blocks for each layer, and the final norm with the tied head."""
    vocabulary, width = embed.wte.weight.shape
    head = nn.Linear(width, vocabulary, bias=False, device="meta")
    head.weight = embed.wte.weight
    body = [half for _ in range(layers) for half in (Attention(width), FeedForward(width))]
    tokens = torch.randint(vocabulary, (8, batch[0], batch[1] + 1))
    return Workload(
        [embed, *body, nn.Sequential(nn.LayerNorm(width), head)],
        lambda parameters: [torch.optim.AdamW(parameters, lr=5e-5, fused=True)],
        [(own[:, :-1].contiguous(), own[:, 1:].contiguous()) for own in tokens],
        microbatches=8,
        cuts=cuts,
        tied=head.weight,
    )


def gpt_small() -> Workload:
    return gpt(Embed(256, 128, 384), 6, (16, 128), {"1f1b": [7], "zbv": [4, 7, 10]})


def distilgpt2() -> Workload:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    embed = Embed(50257, 1024, 768)
    # This saves zeroing and adding 154 MB for every microbatch.
    embed.wte.sparse = True
    work = gpt(embed, 6, (8, 128), {"1f1b": [13], "zbv": [1, 7, 13]})
    modules = {"wte": embed.wte, "ln_f": work.layers[-1][0]}
    names = [("ln_1", "attn.c_attn", "attn.c_proj"), ("ln_2", "mlp.c_fc", "mlp.c_proj")]
    for index, half in enumerate(work.layers[1:-1]):
        for name, module in zip(names[index % 2], half.children(), strict=True):
            modules[f"h.{index // 2}.{name}"] = module
    path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    with safe_open(path, "pt") as file, torch.no_grad():
        embed.wpe.copy_(file.get_tensor("transformer.wpe.weight"))
        for name, module in modules.items():
            for kind, parameter in module.named_parameters():
                value = file.get_tensor(f"transformer.{name}.{kind}")
                parameter.copy_(value.t() if isinstance(module, nn.Linear) else value)
    return work


def gpt2_124m() -> Workload:
    if GPU == "cpu":
        return gpt(Embed(256, 16, 64), 1, (2, 16), {})
    # PyTorch is much faster with the 50,257 tokens padded to a multiple of 64.
    return gpt(Embed(50304, 1024, 768), 12, (16, 1024), {})


WORKLOADS = {
    "mlp-tiny": mlp_tiny,
    "mnist-cnn": mnist_cnn,
    "sparse-embed": sparse_embed,
    "gpt-small": gpt_small,
    "distilgpt2": distilgpt2,
    "gpt2-124m": gpt2_124m,
}


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, -2), labels.flatten())


def update(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def replicated(work: Workload, rank: int, world: int) -> Step:
    model: nn.Module = nn.Sequential(*work.layers)
    optimizers = work.optimizers(list(model.parameters()))
    if world > 1:
        if isinstance(work.layers[0], Embed):
            work.layers[0].wte.sparse = False  # the tied head makes the gradient dense
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def step(x: Tensor, y: Tensor) -> None:
        if world > 1:
            x, y = x.chunk(world)[rank], y.chunk(world)[rank]
        loss = mean_loss(model(x), y)
        loss.backward()
        loss.item()
        update(optimizers)

    return step


def on_gpu(work: Workload, precision: str, compiles: bool) -> Step:
    """Batches come from pinned memory, and the host waits once a step, as in sternwheel."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    if GPU == "cuda":
        work.batches = [(x.pin_memory(), y.pin_memory()) for x, y in work.batches]
    model = nn.Sequential(*work.layers).to(GPU)
    if precision == "bf16":
        model.bfloat16()
    optimizers = work.optimizers(list(model.parameters()))

    @torch.compile(disable=not compiles)
    def forward(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(GPU, torch.bfloat16) if precision == "autocast" else nullcontext():
            return mean_loss(model(x), y)

    def step(x: Tensor, y: Tensor) -> None:
        loss = forward(x.to(GPU, non_blocking=True), y.to(GPU, non_blocking=True))
        loss.backward()
        update(optimizers)
        loss.item()

    return step


def pipelined(work: Workload, rank: int, schedule_name: str) -> Step:
    from torch.distributed import pipelining

    edges = [0, *work.cuts[schedule_name], len(work.layers)]
    count = len(edges) - 1
    kind, own = {
        "1f1b": (pipelining.Schedule1F1B, [rank]),
        "zbv": (pipelining.ScheduleZBVZeroBubble, [rank, 3 - rank]),
    }[schedule_name]
    modules = nn.ModuleList(nn.Sequential(*work.layers[edges[i] : edges[i + 1]]) for i in own)
    work.layers.clear()  # frees what the other rank owns
    # The library knows nothing of tied weights. In a V, both uses are on one rank.
    tied, work.tied = work.tied if schedule_name == "1f1b" else None, None
    cpu = torch.device("cpu")
    stages = [pipelining.PipelineStage(m, i, count, cpu) for m, i in zip(modules, own, strict=True)]
    schedule = kind(
        stages if len(stages) > 1 else stages[0],
        work.microbatches,
        scale_grads=False,
        loss_fn=lambda logits, y: mean_loss(logits, y) / work.microbatches,
    )
    optimizers = work.optimizers(list(modules.parameters()))

    def step(x: Tensor, y: Tensor) -> None:
        losses: list[Tensor] = []
        inputs, target = [x] if 0 in own else [], y if count - 1 in own else None
        schedule.step(*inputs, target=target, losses=losses, return_outputs=False)
        if tied is not None:
            tied.grad = tied.grad.to_dense()
            dist.all_reduce(tied.grad)
        update(optimizers)
        sum(loss.item() for loss in losses)

    return step


class Scored(nn.Sequential):
    def forward(self, x: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        return mean_loss(super().forward(x), labels)


def through_sternwheel(work: Workload, schedule: str) -> Step:
    import sternwheel

    model = Scored(*work.layers)
    (optimizer,) = work.optimizers(list(model.parameters()))
    name: Any = {"1f1b": "1f1b", "zbv": "zb-v"}[schedule]
    pipe = sternwheel.Pipeline(
        model, optimizer, stages=2, microbatches=work.microbatches, schedule=name, device="cpu"
    )
    return pipe.step


def measure(args: argparse.Namespace, rank: int, world: int) -> dict[str, float]:
    if world > 1:
        dist.init_process_group("gloo")
        os.environ["MASTER_PORT"] = os.environ["SECOND_PORT"]
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    work = WORKLOADS[args.workload]()
    if args.layout == "pp2":
        step = pipelined(work, rank, args.schedule)
    elif args.layout.startswith("sternwheel"):
        step = through_sternwheel(work, args.schedule)
    elif args.layout == "cuda":
        step = on_gpu(work, args.precision, args.compile)
    else:
        step = replicated(work, rank, world)
    times: list[float] = []

    def run(count: int) -> None:
        for _ in range(count):
            start = time.perf_counter()
            step(*work.batches[len(times) % len(work.batches)])
            times.append(time.perf_counter() - start)

    def steps_in(seconds: float) -> int:
        count = torch.tensor(max(3, int(seconds / min(times))))
        if world > 1:
            dist.broadcast(count, 0)  # rank 0 decides, so that the ranks agree
        return int(count)

    run(3)
    if min(times) < 0.3:
        run(steps_in(0.3))
    warm = len(times)
    run(steps_in(args.seconds))
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()
    return {
        "step_ms": 1e3 * statistics.median(times[warm:]),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def launch(layout: str) -> dict[str, float]:
    """Run this script once for each rank, and merge their reports."""
    world, threads = LAYOUTS[layout]
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        port, second_port = first.getsockname()[1], second.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    env["SECOND_PORT"] = str(second_port)
    # Otherwise every large tensor is paged in afresh in every step.
    env |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    ranks = [
        subprocess.Popen(
            [sys.executable, *sys.argv, "--rank", str(rank)],
            env=env | {"RANK": str(rank), "WORLD_SIZE": str(world)},
            stdout=subprocess.PIPE,
        )
        for rank in range(world)
    ]
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
    finally:
        for rank in ranks:
            rank.kill()
    if any(codes):
        sys.exit(f"a rank failed: exit codes {codes}")
    reports = [json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks]
    return {
        "step_ms": min(report["step_ms"] for report in reports),
        "peak_mib": sum(report["peak_mib"] for report in reports),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("layout", choices=LAYOUTS)
    parser.add_argument("--schedule", default="1f1b", choices=["1f1b", "zbv"])
    parser.add_argument("--precision", default="f32", choices=["f32", "autocast", "bf16"])
    parser.add_argument("--compile", action="store_true", help="on a GPU, use torch.compile")
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to time")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    world = LAYOUTS[args.layout][0]
    print(json.dumps(launch(args.layout) if args.rank is None else measure(args, args.rank, world)))


if __name__ == "__main__":
    main()
