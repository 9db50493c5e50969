"""Run sternwheel and PyTorch in turn on the same workloads, and print the ratios.

Each side's figure is the best of its runs' median step times. Keep the machine otherwise idle.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from workloads import HERE, WORKLOADS, random_text, sparse_embed_data, uneven_chats

CPU = "parallel.device=cpu"
OUR_LAYOUTS = {
    "2 stages": ["parallel.stages=2", "parallel.threads=1"],
    "2 stages, auto": ["parallel.stages=2", "parallel.threads=1", "parallel.schedule=auto"],
    "2 replicas": ["parallel.replicas=2", "parallel.threads=1", "parallel.microbatches=1"],
    "2 threads": ["parallel.threads=2", "parallel.microbatches=1"],
}
# Where a whole share of the batch would not fit the cache.
REPLICA_SETTINGS = {"mnist-cnn": ["parallel.microbatches=4"]}
PEER_LAYOUTS = {
    "2 stages": ["pp2"],
    "2 stages, ZB-V": ["pp2", "--schedule", "zbv"],
    "2 replicas": ["dp2"],
    "2 threads": ["single2"],
}
# On a GPU, both sides use one card, and PyTorch takes the whole batch at once. Its first setting is
# the one that ratios are taken against.
IN_F32 = (
    {"f32": ["cuda"]},
    {"1 stage": ["parallel.microbatches=1"], "2 stages": ["parallel.stages=2"]},
)
IN_BF16 = (
    {
        "compiled autocast": ["cuda", "--precision=autocast", "--compile"],
        "compiled bf16, no masters": ["cuda", "--precision=bf16", "--compile"],
        "eager autocast": ["cuda", "--precision=autocast"],
    },
    {
        "bf16-mixed": ["train.precision=bf16-mixed"],
        "bf16": [],
        "bf16, 4 microbatches": ["parallel.microbatches=4"],
        "bf16, 2 stages": ["parallel.stages=2", "parallel.microbatches=4"],
    },
)
CHAT_SETTINGS = {
    "the defaults": [],
    "2 stages": ["parallel.stages=2"],
    "1 microbatch": ["parallel.microbatches=1"],
    "bf16": ["train.precision=bf16"],
    "nf4": ["model.quantize=nf4"],
}
CPU_WORKLOADS = ["mlp-tiny", "mnist-cnn", "sparse-embed", "gpt-small", "distilgpt2", "chat-lora"]
GPU_WORKLOADS = ["mlp-tiny", "mnist-cnn", "sparse-embed", "gpt2-124m"]


@dataclass(order=True)
class Run:
    step_ms: float
    peak_mib: float


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


# A child's peak memory starts at its parent's, so a bare interpreter is put in between.
PEAK_KIB = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_ours(binary: str, workload: str, settings: list[str], folder: Path, procs: int = 1) -> Run:
    log = folder / "log.jsonl"
    overrides = [f"--set={setting}" for setting in [*settings, f"output.log={log}"]]
    train = [binary, "train", str(HERE / "jobs" / f"{workload}.toml"), *overrides]
    if procs > 1:
        train = [binary, "launch", f"--procs={procs}", "--", *train]
    peak_kib = int(output_of([sys.executable, "-S", "-c", PEAK_KIB, *train]))
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    steps = [line for line in lines if line["event"] == "step"]
    if workload == "chat-lora":  # Its steps differ in size.
        return Run(statistics.mean(step["step_ms"] for step in steps[1:]), peak_kib / 1024)
    steady = [
        s["step_ms"] for s in steps[len(steps) // 10 :] if s["samples"] == steps[0]["samples"]
    ]
    return Run(statistics.median(steady), peak_kib / 1024)


def run_candle(workload: str) -> float:
    """Built for this very processor, and with an allocator that keeps freed memory."""
    build = (
        f"--manifest-path={HERE / 'candle/Cargo.toml'}",
        f"--target-dir={HERE.parent / 'target/candle'}",
    )
    native = ["env", "RUSTFLAGS=-Ctarget-cpu=native", "cargo", "build", "--release", "--locked"]
    output_of([*native, *build])
    settings = ["RAYON_NUM_THREADS=2", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 40}"]
    program = HERE.parent / "target/candle/release/candle-peer"
    return float(output_of(["env", *settings, str(program), workload]))


def run_peer(workload: str, layout: list[str]) -> Run:
    command = [sys.executable, str(HERE / "torch_peer.py"), workload, *layout]
    return Run(**json.loads(output_of(command)))


def compare_python(args: argparse.Namespace, workload: str) -> None:
    """One PyTorch model, through PyTorch's pipeline and through the Python package."""
    layouts = [
        [layout, f"--schedule={schedule}"]
        for schedule in ("1f1b", "zbv")
        for layout in ("pp2", "sternwheel", "sternwheel-processes")
    ]
    rounds = [[run_peer(workload, layout) for layout in layouts] for _ in range(args.rounds)]
    times = [statistics.median(run.step_ms for run in runs) for runs in zip(*rounds, strict=True)]
    print(workload)
    for at, (layout, step_ms) in enumerate(zip(layouts, times, strict=True)):
        ratio = times[at - at % 3] / step_ms
        print(f"  {' '.join(layout):40}{step_ms:10.2f} ms a step, {ratio:.2f}x PyTorch's pipeline")


def compare_chats(args: argparse.Namespace, folder: Path) -> None:
    data = [*uneven_chats(folder), CPU]
    # Otherwise PyTorch's large tensors are paged in afresh at every step.
    peer = ["env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 40}", sys.executable]
    peer += [str(HERE / "chat_peer.py"), str(folder / "chats.jsonl")]
    rounds = [
        [Run(**json.loads(output_of(peer)))]
        + [run_ours(args.binary, "chat-lora", data + own, folder) for own in CHAT_SETTINGS.values()]
        for _ in range(args.rounds)
    ]
    best = [min(runs) for runs in zip(*rounds, strict=True)]
    print("chat-lora")
    for name, run in zip(["peft", *CHAT_SETTINGS], best, strict=True):
        speed, memory = best[0].step_ms / run.step_ms, run.peak_mib / best[0].peak_mib
        print(
            f"  {name:14}{run.step_ms:7.0f} ms a step, {speed:.2f}x; {run.peak_mib:.0f} MiB, {memory:.0%}"
        )


def compare(args: argparse.Namespace, workload: str, folder: Path) -> None:
    if workload == "chat-lora":
        return compare_chats(args, folder)
    data = WORKLOADS[workload](folder)
    ours: dict[str, list[Run]] = {}
    peer: dict[str, list[Run]] = {}
    for _ in range(args.rounds):
        pairs = list(zip(PEER_LAYOUTS, OUR_LAYOUTS, strict=True))
        for theirs, own in pairs if args.all_layouts else pairs[:1]:
            peer.setdefault(theirs, []).append(run_peer(workload, PEER_LAYOUTS[theirs]))
            tuned = REPLICA_SETTINGS.get(workload, []) if own == "2 replicas" else []
            run = run_ours(args.binary, workload, [*data, *OUR_LAYOUTS[own], *tuned, CPU], folder)
            ours.setdefault(own, []).append(run)

    print(workload)
    for side, layouts in (("sternwheel", ours), ("PyTorch", peer)):
        for name, runs in layouts.items():
            best, worst = min(runs), max(runs)
            timing = f"{best.step_ms:9.3f} ms a step (worst run {worst.step_ms:.3f})"
            print(f"  {side:10}  {name:14}  {timing}, {best.peak_mib:.0f} MiB")

    def fastest(layouts: dict[str, list[Run]], prefix: str) -> float:
        return min(min(runs).step_ms for name, runs in layouts.items() if name.startswith(prefix))

    print(
        f"  pipeline against pipeline: {fastest(peer, '2 stages') / fastest(ours, '2 stages'):.2f}x"
    )
    if args.all_layouts:
        print(f"  best against best: {fastest(peer, '') / fastest(ours, ''):.2f}x")


def compare_on_gpu(args: argparse.Namespace, workload: str, folder: Path) -> None:
    os.environ["FLAGS_selected_gpus"] = "0"
    data = [*WORKLOADS[workload](folder), "parallel.device=cuda"]
    times: dict[str, list[float]] = {}
    theirs, ours = IN_BF16 if workload == "gpt2-124m" else IN_F32

    def record(name: str, run: Run) -> None:
        print(f"{workload}, {name}: {run.step_ms:.3f} ms", file=sys.stderr)
        times.setdefault(name, []).append(run.step_ms)

    for _ in range(args.rounds):
        for name, layout in theirs.items():
            record(f"PyTorch, {name}", run_peer(workload, [*layout, "--seconds=1"]))
        for name, layout in ours.items():
            record(f"sternwheel, {name}", run_ours(args.binary, workload, data + layout, folder))
    print(workload)
    baseline = min(next(iter(times.values())))
    for name, runs in times.items():
        print(f"  {name:34} {min(runs):9.3f} ms a step, {baseline / min(runs):.2f}x")


def compare_processes(args: argparse.Namespace, workload: str, folder: Path) -> None:
    job = [*WORKLOADS[workload](folder), *OUR_LAYOUTS["2 stages"], CPU]
    rounds = [
        [run_ours(args.binary, workload, job, folder, procs) for procs in (1, 2)]
        + [run_peer(workload, PEER_LAYOUTS["2 stages"])]
        for _ in range(args.rounds)
    ]
    threads, processes, peer = (min(runs).step_ms for runs in zip(*rounds, strict=True))
    print(
        f"{workload}: two processes take {processes:.3f} ms a step, {processes / threads:.2f} of two"
        f" threads' time; against PyTorch's pipeline: {peer / processes:.2f}x"
    )


def compare_candle(args: argparse.Namespace, workload: str, folder: Path) -> None:
    job = [*WORKLOADS[workload](folder), *OUR_LAYOUTS["2 stages, auto"], CPU]
    pairs = [
        (run_candle(workload), run_ours(args.binary, workload, job, folder).step_ms)
        for _ in range(args.rounds)
    ]
    peer, ours = (min(times) for times in zip(*pairs, strict=True))
    print(
        f"{workload}: two stages take {ours:.1f} ms a step and candle {peer:.1f}, {peer / ours:.2f}x"
    )


def compare_heights(args: argparse.Namespace, folder: Path) -> None:
    tables = [
        [*sparse_embed_data(folder, rows), *OUR_LAYOUTS["2 stages"], CPU] for rows in (10**6, 10**7)
    ]
    pairs = [
        [run_ours(args.binary, "sparse-embed", table, folder) for table in tables]
        for _ in range(args.rounds)
    ]
    short, tall = (min(runs).step_ms for runs in zip(*pairs, strict=True))
    print(
        f"sparse-embed, ten times as tall: {tall:.3f} ms against {short:.3f}, {tall / short:.2f}x"
    )


def compare_recompute(args: argparse.Namespace, folder: Path) -> None:
    """Activations are what more samples add to the peak."""
    data = [*random_text(folder), *OUR_LAYOUTS["2 stages"], CPU, "train.steps=2"]
    for recompute in ("none", "block"):
        settings = [*data, f"parallel.recompute={recompute}"]
        small, large = (
            run_ours(args.binary, "gpt-small", [*settings, f"data.batch_size={size}"], folder)
            for size in (16, 80)
        )
        activations = (large.peak_mib - small.peak_mib) / 4
        print(
            f"gpt-small, recompute {recompute}: {activations:.1f} MiB of activations,"
            f" {small.peak_mib:.0f} MiB in all, {small.step_ms:.0f} ms a step"
        )


def time_checkpoints(args: argparse.Namespace, folder: Path) -> None:
    job = [*random_text(folder), *OUR_LAYOUTS["2 stages"], CPU, f"train.steps={args.rounds}"]
    run_ours(
        args.binary,
        "distilgpt2",
        [*job, f"checkpoint.dir={folder / 'saves'}", "checkpoint.every=1"],
        folder,
    )
    for line in map(json.loads, (folder / "log.jsonl").read_text().splitlines()):
        if line["event"] == "checkpoint":
            pause, write = line["pause_ms"], line["write_ms"]
            print(
                f"distilgpt2, save {line['step']}: a pause of {pause:.0f} ms for a write of {write:.0f} ms, {pause / write:.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--all-layouts", action="store_true", help="not only two stages with 1F1B")
    parser.add_argument("--heights", action="store_true", help="instead, compare two table sizes")
    parser.add_argument("--recompute", action="store_true", help="instead, weigh activations")
    parser.add_argument(
        "--processes", action="store_true", help="instead, a process for each stage"
    )
    parser.add_argument("--python", action="store_true", help="instead, the Python package")
    parser.add_argument("--candle", action="store_true", help="instead, candle as the peer")
    parser.add_argument("--checkpoints", action="store_true", help="instead, time saves")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--binary", default=str(HERE.parent / "target/release/sternwheel"))
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        # Tokens of temporary files should not stay in the cache, but compiled kernels may.
        if args.device == "cpu":
            os.environ["STERNWHEEL_CACHE"] = folder
        if args.checkpoints:
            time_checkpoints(args, Path(folder))
            return
        if args.python:
            for workload in args.workloads or ["mlp-tiny", "gpt-small"]:
                compare_python(args, workload)
            return
        if args.candle:
            for workload in args.workloads or ["mnist-cnn", "gpt-small"]:
                compare_candle(args, workload, Path(folder))
            return
        if args.heights or args.recompute:
            (compare_heights if args.heights else compare_recompute)(args, Path(folder))
            return
        for workload in args.workloads or (
            CPU_WORKLOADS if args.device == "cpu" else GPU_WORKLOADS
        ):
            on_cpu = compare_processes if args.processes and workload != "chat-lora" else compare
            (on_cpu if args.device == "cpu" else compare_on_gpu)(args, workload, Path(folder))


if __name__ == "__main__":
    main()
