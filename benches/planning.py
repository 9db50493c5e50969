"""Hold the planner to what then runs, on two stages of one thread. Keep the machine otherwise idle.

Timings alternate, and each figure is the best of its runs' median step times.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from compare import CPU, CPU_WORKLOADS, OUR_LAYOUTS, output_of, run_ours
from workloads import HERE, WORKLOADS

SECTIONS = {"gpipe": 2, "1f1b": 2, "zb-h1": 2, "interleaved": 4, "zb-v": 4, "dualpipe-v": 4}
# The length of each run that screens a layout.
SCREENING_STEPS = {"mlp-tiny": 1000, "mnist-cnn": 10, "sparse-embed": 20}
FINALISTS = 2


@dataclass
class Job:
    binary: str
    workload: str
    folder: Path

    def __post_init__(self) -> None:
        self.base = [*WORKLOADS[self.workload](self.folder), *OUR_LAYOUTS["2 stages"], CPU]

    def output(self, command: str, settings: list[str], *flags: str) -> str:
        job, keys = HERE / "jobs" / f"{self.workload}.toml", [*self.base, *settings]
        return output_of([self.binary, command, str(job), *flags, *(f"--set={k}" for k in keys)])

    def step_ms(self, settings: list[str]) -> float:
        return run_ours(self.binary, self.workload, [*self.base, *settings], self.folder).step_ms

    def forget_timings(self) -> None:
        shutil.rmtree(self.folder / "timings", ignore_errors=True)


def figures(summary: str, title: str) -> list[float]:
    line = next(line for line in summary.splitlines() if line.startswith(title))
    return [float(number) for number in re.findall(r"stage \d+ ([\d.]+)", line)]


def idle_share(trace: Path) -> float:
    """Of the median step, each counted from the end of the one before."""
    busy: dict[int, float] = defaultdict(float)
    ends: dict[int, float] = defaultdict(float)
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event.get("cat") == "compute":
            step = event["args"]["step"]
            busy[step] += event["dur"]
            ends[step] = max(ends[step], event["ts"] + event["dur"])
    pairs = itertools.pairwise(sorted(ends))
    return statistics.median(1 - busy[own] / 2 / (ends[own] - ends[last]) for last, own in pairs)


def forecast(job: Job, rounds: int) -> None:
    for schedule in ("1f1b", "auto"):
        settings, trace = [f"parallel.schedule={schedule}"], job.folder / "trace.json"
        predicted, measured, idle = [], [], []
        for _ in range(rounds):
            job.forget_timings()
            started = time.monotonic()
            plan = json.loads(job.output("plan", settings, "--json"))
            seconds = time.monotonic() - started
            predicted.append(plan["step_ms"])
            measured.append(job.step_ms([*settings, f"output.trace={trace}"]))
            idle.append(idle_share(trace))
        summary = job.output("train", [*settings, "train.steps=4"])
        held = zip(plan["peak_bytes"], figures(summary, "Tensor memory"), strict=True)
        memory = ", ".join(f"{planned / 2**20 / mib:.3f}" for planned, mib in held)
        ratios = sorted(a / b for a, b in zip(predicted, measured, strict=True))
        print(
            f"{job.workload}, {schedule} ({plan['schedule']}): {min(predicted):.3f} ms predicted in"
            f" {seconds:.1f} s, {min(measured):.3f} measured; pairs {ratios[0]:.2f} to {ratios[-1]:.2f};"
            f" memory {memory}; idle {plan['bubble']:.1%} predicted,"
            f" {', '.join(f'{own:.1%}' for own in sorted(idle))} measured"
        )


def layouts(job: Job) -> list[list[str]]:
    """Every cut of a small model. For a transformer, each default cut and its neighbours."""
    ops = json.loads(job.output("inspect", [], "--json"))["ops"]
    forward = [op for op in ops if op["role"] == "forward" and op["type"] != "reshape"]
    names = [op["outputs"][0] for op in forward]
    found = []
    for schedule, sections in SECTIONS.items():
        named = f"parallel.schedule={schedule}"
        if job.workload in SCREENING_STEPS:
            scores = next(at for at, op in enumerate(forward) if "cross_entropy" in op["type"])
            cuts = [
                list(cut) for cut in itertools.combinations(names[1 : scores + 1], sections - 1)
            ]
        elif schedule == "gpipe":
            cuts = []
        else:
            norms = [at for at, op in enumerate(forward) if op["type"] == "layer_norm"]
            starts = [
                names.index(n) for n in json.loads(job.output("plan", [named], "--json"))["cut"]
            ]
            nearest = [min(range(len(norms)), key=lambda n: abs(norms[n] - own)) for own in starts]
            moved = {
                tuple(own + by * (at == which) for at, own in enumerate(nearest))
                for which, by in itertools.product(range(len(nearest)), (-1, 0, 1))
            }
            sound = [
                own
                for own in sorted(moved)
                if list(own) == sorted(set(own) & set(range(len(norms))))
            ]
            cuts = [[names[norms[n]] for n in own] for own in sound]
            found.append([named])
        found += [[named, f"parallel.cut={json.dumps(cut)}"] for cut in cuts]
    return found


def against_trials(job: Job, rounds: int) -> None:
    short, tried = f"train.steps={SCREENING_STEPS.get(job.workload, 3)}", layouts(job)
    finalists = sorted(tried, key=lambda layout: job.step_ms([*layout, short]))[:FINALISTS]
    job.forget_timings()
    auto = ["parallel.schedule=auto"]
    plan = json.loads(job.output("plan", auto, "--json"))
    runs = [[job.step_ms(layout) for layout in [auto, *finalists]] for _ in range(rounds)]
    planned, *rivals = (min(times) for times in zip(*runs, strict=True))
    best, layout = min(zip(rivals, finalists, strict=True))
    print(
        f"{job.workload}: auto takes {planned:.3f} ms with {plan['schedule']} at {plan['cut']},"
        f" {planned / best:.3f} of the best of {len(tried)} layouts, {' '.join(layout)}"
    )


def telemetry(job: Job, rounds: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    monitors = [f"output.{key}={job.folder / key}" for key in ("trace", "timeline", "tensorboard")]
    monitors.append(f"output.metrics_listen={address}")
    pairs = [[job.step_ms(settings) for settings in ([], monitors)] for _ in range(rounds)]
    off, on = (min(times) for times in zip(*pairs, strict=True))
    print(f"{job.workload}: {on:.3f} ms with every monitor, {off:.3f} with none, {on / off:.3f}")


def main() -> None:
    measures = {"forecast": forecast, "auto": against_trials, "telemetry": telemetry}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("workloads", nargs="*", default=CPU_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--binary", default=str(HERE.parent / "target/release/sternwheel"))
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STERNWHEEL_CACHE"] = folder
        for workload in args.workloads:
            measures[args.measure](Job(args.binary, workload, Path(folder)), args.rounds)


if __name__ == "__main__":
    main()
