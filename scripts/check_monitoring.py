"""Give a job's metrics to promtool, and its TensorBoard folder to TensorBoard's own reader.

It needs Debian's `prometheus` or `promtool` package, and `tensorboard` from PyPI.
"""

import argparse
import json
import math
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parent.parent
# Replicas, clipping, scaling and evaluation each add series.
JOB = [
    "parallel.device=cpu",
    "parallel.replicas=2",
    "model.kind=mlp",
    "optimizer.clip_norm=1.0",
    "optimizer.loss_scale=1024",
    "train.eval_every=2",
    "output.log=log.jsonl",
]


def train(binary: str, *settings: str) -> list[str]:
    return [binary, "train", "mnist", *(f"--set={setting}" for setting in [*JOB, *settings])]


def require(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {what}")


def page_after_an_evaluation(job: subprocess.Popen[bytes], address: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    while job.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)
        try:
            page: str = direct.open(f"http://{address}/metrics", timeout=10).read().decode()
        except OSError:
            continue
        if "sternwheel_evaluation_metric{" in page:
            return page
    sys.exit("FAILED: the job served no evaluation")


def check_metrics(binary: str, folder: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = train(binary, "train.steps=100000000", f"output.metrics_listen={address}")
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as job:
        try:
            page = page_after_an_evaluation(job, address)
        finally:
            job.kill()
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    names = [line.split()[2] for line in page.splitlines() if line.startswith("# TYPE")]
    manual = (ROOT / "docs/monitoring.md").read_text()
    for name in names:
        require(f"`{name}`" in manual, f"docs/monitoring.md lacks {name}")
    print(f"promtool accepts all {len(names)} metrics")


def check_tensorboard(binary: str, folder: Path) -> None:
    def run(steps: int) -> None:
        saving = ["checkpoint.dir=saves", "checkpoint.every=4", "output.tensorboard=board"]
        command = train(binary, f"train.steps={steps}", *saving)
        subprocess.run(command, cwd=folder, capture_output=True, check=True)

    run(6)
    # Without its last checkpoint, the job takes steps 5 and 6 again.
    max((folder / "saves").glob("step-*")).rename(folder / "lost")
    run(8)
    board = EventAccumulator(str(folder / "board")).Reload()
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    for tag, event, field in [
        ("train/loss", "step", "loss"),
        ("train/lr", "step", "lr"),
        ("train/grad_norm", "step", "grad_norm"),
        ("train/loss_scale", "step", "loss_scale"),
        ("speed/step_ms", "step", "step_ms"),
        ("eval/loss", "eval", "loss"),
        ("eval/accuracy", "eval", "accuracy"),
    ]:
        logged = {line["step"]: line[field] for line in log if line["event"] == event}
        read = board.Scalars(tag)
        require(max(logged) == 8 and [own.step for own in read] == list(logged), f"{tag}: {read}")
        for own in read:
            require(math.isclose(own.value, logged[own.step], rel_tol=1e-6), f"{tag}: {own}")
    print("TensorBoard reads the log's values, each step once across a resume")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/debug/sternwheel")
    binary = str(parser.parse_args().binary.resolve())
    for check in (check_metrics, check_tensorboard):
        with tempfile.TemporaryDirectory() as folder:
            check(binary, Path(folder))


if __name__ == "__main__":
    main()
