"""Time the start of a job, and see how its steps and memory grow. It needs Linux, and an idle machine."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from compare import CPU, OUR_LAYOUTS, run_ours
from safetensors.numpy import save_file
from workloads import HERE, mlp_tiny_data

STAGES = [*OUR_LAYOUTS["2 stages"], CPU]


def start(binary: str, workload: str, settings: list[str], log: Path) -> subprocess.Popen[bytes]:
    log.write_text("")
    keys = [f"--set={key}" for key in [*STAGES, *settings, f"output.log={log}"]]
    command = [binary, "train", str(HERE / "jobs" / f"{workload}.toml"), *keys]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def wait_for_step(job: subprocess.Popen[bytes], log: Path, step: int, pause: float) -> None:
    with log.open("rb") as lines:
        while (step := step - lines.read().count(b"\n")) > 0:
            if job.poll() is not None:
                raise SystemExit(f"{job.args!r} ended too soon")
            time.sleep(pause)


def first_step_seconds(binary: str, log: Path) -> float:
    started = time.monotonic()
    with start(binary, "mnist-cnn", [], log) as job:
        wait_for_step(job, log, 1, 0.002)
        job.kill()
        return time.monotonic() - started


def long_run(binary: str, folder: Path) -> None:
    log, sizes = folder / "log.jsonl", []
    with start(binary, "mlp-tiny", [*mlp_tiny_data(folder), "train.steps=200000"], log) as job:
        for step in (1_000, 10_000, 100_000):
            wait_for_step(job, log, step, 0.02)
            status = Path(f"/proc/{job.pid}/status").read_text()
            sizes.append(f"{status.split('VmRSS:')[1].split()[0]} KiB at step {step}")
        job.kill()
    print(f"mlp-tiny holds {', '.join(sizes)}")


def tenfold(binary: str, folder: Path, width: int, rounds: int) -> None:
    def settings(layers: int = 11, microbatches: int = 8, samples: int = 20_480) -> list[str]:
        path = folder / f"{samples}.safetensors"
        x = np.random.default_rng(0).standard_normal((samples, 32), dtype=np.float32)
        save_file({"x": x, "label": (x[:, 0] > 0).astype(np.int64)}, path)
        sizes = [f"parallel.microbatches={microbatches}", f"data.batch_size={32 * microbatches}"]
        model = [f"model.hidden={json.dumps([width] * layers)}", "optimizer.lr=0.001"]
        return [*STAGES, f"data.path={path}", "train.steps=30", *sizes, *model]

    jobs = {
        "": settings(),
        "layers": settings(layers=101),
        "microbatches": settings(microbatches=80),
        "data": settings(samples=204_800),
    }
    runs = [
        [run_ours(binary, "mlp-tiny", job, folder) for job in jobs.values()] for _ in range(rounds)
    ]
    base, *others = (min(own) for own in zip(*runs, strict=True))
    for name, run in zip(list(jobs)[1:], others, strict=True):
        print(
            f"{width} wide, ten times the {name}: {run.step_ms / base.step_ms:.2f} times the step,"
            f" {run.peak_mib / base.peak_mib:.2f} times the memory"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--binary", default=str(HERE.parent / "target/release/sternwheel"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        times = [first_step_seconds(args.binary, folder / "log.jsonl") for _ in range(args.rounds)]
        print(f"mnist-cnn's first step ends {min(times):.2f} to {max(times):.2f} s after launch")
        # The narrow network stays in the cache at any depth, and the wide one does not.
        for width in (32, 256):
            tenfold(args.binary, folder, width, args.rounds)
        long_run(args.binary, folder)


if __name__ == "__main__":
    main()
