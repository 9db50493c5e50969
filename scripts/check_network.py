"""Run a job across four network namespaces on a bridge, and break it in each way.

It needs Linux, root, iproute2 and nftables. Everything that it makes is inside namespaces of its own.

    cargo build && python3 scripts/check_network.py
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PREFIX, HOSTS, PEER_TIMEOUT_S = f"sternwheel{os.getpid()}", 4, 3
JOB = ["parallel.device=cpu", f"parallel.peer_timeout_s={PEER_TIMEOUT_S}"]
Rank = subprocess.Popen[str]


def inside(host: int | str, command: str) -> None:
    subprocess.run(["ip", "netns", "exec", f"{PREFIX}-{host}", *command.split()], check=True)


def build_network() -> None:
    for host in ["switch", *range(HOSTS)]:
        subprocess.run(["ip", "netns", "add", f"{PREFIX}-{host}"], check=True)
    inside("switch", "ip link add name bridge0 up type bridge")
    for host in range(HOSTS):
        inside("switch", f"ip link add port{host} type veth peer name eth0 netns {PREFIX}-{host}")
        inside("switch", f"ip link set port{host} master bridge0 up")
        inside(host, f"ip address add 10.77.0.{host + 1}/24 dev eth0")
        inside(host, "ip link set eth0 up")


def require(holds: bool, what: str) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {what}", flush=True)
    if not holds:
        sys.exit(1)


class Jobs:
    def __init__(self, binary: str, folder: Path) -> None:
        self.binary, self.log, self.weights = binary, folder / "log.jsonl", folder / "weights"
        self.started: list[Rank] = []

    def command(self, settings: list[str]) -> list[str]:
        self.log.unlink(missing_ok=True)
        outputs = [f"output.log={self.log}", f"output.weights={self.weights}"]
        return [
            self.binary,
            "train",
            "mnist",
            *(f"--set={own}" for own in JOB + outputs + settings),
        ]

    def start(self, *settings: str, size: int = HOSTS) -> list[Rank]:
        command = self.command(list(settings))
        shared = {"MASTER_ADDR": "10.77.0.1", "WORLD_SIZE": str(size), "STERNWHEEL_SECRET": PREFIX}
        self.started += [
            subprocess.Popen(
                ["ip", "netns", "exec", f"{PREFIX}-{rank}", *command],
                env={**os.environ, **shared, "RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(size)
        ]
        return self.started[-size:]

    def finish(self, ranks: list[Rank]) -> list[dict[str, float]]:
        for rank in ranks:
            said = rank.communicate(timeout=300)[1]
            if rank.returncode:
                sys.exit(said)
        return self.steps()

    def steps(self) -> list[dict[str, float]]:
        lines = map(json.loads, self.log.read_text().splitlines())
        return [line for line in lines if line["event"] == "step"]


def check_training(jobs: Jobs) -> None:
    settings = ["train.steps=6", "optimizer.clip_norm=1", "parallel.replicas=2"]
    subprocess.run(jobs.command(settings), check=True, capture_output=True)
    expected = [step["loss"] for step in jobs.steps()], jobs.weights.read_bytes()
    jobs.weights.unlink()
    losses = [step["loss"] for step in jobs.finish(jobs.start(*settings))]
    require((losses, jobs.weights.read_bytes()) == expected, "four hosts have one process's bits")


def check_secret(jobs: Jobs) -> None:
    bare = {name: value for name, value in os.environ.items() if name != "STERNWHEEL_SECRET"}
    variables = {**bare, "MASTER_ADDR": "10.77.0.1", "WORLD_SIZE": "2", "RANK": "0"}
    command = ["ip", "netns", "exec", f"{PREFIX}-0", *jobs.command([])]
    ended = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=60, check=False
    )
    require(ended.returncode == 1 and "STERNWHEEL_SECRET" in ended.stderr, "a secret is required")


def check_loss(
    jobs: Jobs, what: str, victim: int, harm: Callable[[Rank], None], limit: float
) -> None:
    ranks, deadline = jobs.start("train.steps=1000000"), time.monotonic() + 60
    while not (jobs.log.exists() and jobs.log.stat().st_size) and time.monotonic() < deadline:
        time.sleep(0.05)
    harm(ranks[victim])
    started, others = time.monotonic(), ranks[:victim] + ranks[victim + 1 :]
    said = [rank.communicate(timeout=60)[1].splitlines()[-1] for rank in others]
    took = time.monotonic() - started
    ranks[victim].kill()
    ranks[victim].communicate()
    is_named = all(rank.returncode == 1 for rank in others) and all(
        f"lost rank {victim} " in own for own in said
    )
    require(
        is_named and took < limit,
        f"{what} of rank {victim} ends the rest in {took:.2f} s: {said[0]}",
    )


def check_losses(jobs: Jobs) -> None:
    for victim in range(HOSTS):
        check_loss(jobs, "SIGKILL", victim, lambda rank: rank.kill(), 2)
    for victim in (0, 3):
        check_loss(
            jobs,
            "SIGSTOP",
            victim,
            lambda rank: rank.send_signal(signal.SIGSTOP),
            PEER_TIMEOUT_S + 2,
        )

    def cut_off(_: Rank) -> None:
        inside(2, "nft add table inet cut")
        for hook in ("input", "output"):
            inside(
                2,
                f"nft add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; policy drop ; }}",
            )

    check_loss(jobs, "a partition", 2, cut_off, PEER_TIMEOUT_S + 2)
    inside(2, "nft delete table inet cut")


def limit_rate(rate: str) -> None:
    for host in range(HOSTS):
        inside(host, f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 50ms")


def check_slow_step(jobs: Jobs) -> None:
    limit_rate("8mbit")
    seconds = jobs.finish(jobs.start("train.steps=1", "data.batch_size=2000"))[0]["step_ms"] / 1e3
    require(seconds > 3 * PEER_TIMEOUT_S, f"a step of {seconds:.0f} s is not taken for a failure")


def compare_wires(jobs: Jobs) -> None:
    limit_rate("1gbit")
    job = ["model.kind=mlp", "model.hidden=[2048,2048]", "data.batch_size=8", "train.steps=12"]
    layout = ["parallel.stages=1", "parallel.microbatches=1"]
    times: dict[str, list[float]] = {"f32": [], "fp16": []}
    for wire in [*times] * 5:
        steps = jobs.finish(jobs.start(*job, *layout, f"parallel.allreduce={wire}", size=2))
        times[wire].append(statistics.median(step["step_ms"] for step in steps[2:]))
    whole, half = min(times["f32"]), min(times["fp16"])
    print(f"at 1 Gbit/s: f32 {whole:.0f} ms a step, fp16 {half:.0f} ms, {whole / half:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(ROOT / "target/debug/sternwheel"))
    parser.add_argument("--wires", action="store_true", help="instead, time f32 and fp16 allreduce")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(args.binary, Path(folder))
        try:
            build_network()
            for check in (
                [compare_wires]
                if args.wires
                else [check_training, check_secret, check_losses, check_slow_step]
            ):
                check(jobs)
        finally:
            for rank in jobs.started:
                rank.kill()
            for host in ["switch", *range(HOSTS)]:
                subprocess.run(["ip", "netns", "delete", f"{PREFIX}-{host}"], check=False)


if __name__ == "__main__":
    main()
