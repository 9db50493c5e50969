"""Print what the CUDA back end does in one step of a workload, and an estimate of its time on an H100.

The real program runs on an emulated GPU that skips the arithmetic, and logs each launch. The estimate
gives a launch the longer of its bytes at the memory's peak and its products at the cores' peak.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from workloads import HERE, WORKLOADS

# NVIDIA's figures for the H100 SXM, a second, without sparsity.
PEAK_BYTES, PEAK_FLOPS_16_BIT, PEAK_FLOPS_F32 = 3.35e12, 989e12, 67e12

# Norms, activations, adds and bias sums.
ELEMENTWISE = {"normalize", "normalize_gradient", "gate", "activate", "scale", "binary"}
ELEMENTWISE |= {"binary_broadcast", "sum", "sum_columns", "sum_parts"}

# Runs of these lengths differ by steady steps alone.
FEW, MANY = 2, 4


def tally(command: list[str], folder: Path, steps: int) -> Counter[tuple[str, str]]:
    """For each figure and each kernel, its total in a run of so many steps."""
    log, counts = folder / f"launches-{steps}", folder / f"counts-{steps}"
    machine = {"EMULATED_IDLE": "1", "EMULATED_GPUS": "1", "EMULATED_MIB": "80000"}
    files = {"STERNWHEEL_LAUNCH_LOG": str(log), "EMULATOR_COUNTS": str(counts)}
    done = subprocess.run(
        [*command, f"--set=train.steps={steps}"],
        env=os.environ | machine | files,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(done.stderr)
    totals: Counter[tuple[str, str]] = Counter()
    for name, *work in map(str.split, log.read_text().splitlines()):
        moved, flops = map(int, work)
        is_product = name.startswith("product_")
        peak = PEAK_FLOPS_F32 if name == "product_f32" else PEAK_FLOPS_16_BIT
        totals["launches", name] += 1
        totals["product_flops" if is_product else "attention_flops", name] += flops
        totals["elementwise_bytes" if name in ELEMENTWISE else "other_bytes", name] += moved
        totals["nanoseconds", name] += round(1e9 * max(moved / PEAK_BYTES, flops / peak))
    for line in counts.read_text().splitlines():
        times, what = line.split(" ", 1)
        if what == "unaligned products":
            totals["unaligned_products", ""] = int(times)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/roofline", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--json", action="store_true", help="print the totals as one object")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    built = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent / "target")) / "debug/sternwheel"
    with tempfile.TemporaryDirectory() as name:
        settings = [*WORKLOADS[args.workload](Path(name)), "parallel.device=cuda", *args.set]
        command = [str(built), "train", str(HERE / "jobs" / f"{args.workload}.toml")]
        command += [f"--set={setting}" for setting in settings]
        step = tally(command, Path(name), MANY) - tally(command, Path(name), FEW)

    def total(figure: str, kernel: str | None = None) -> int:
        own = [n for (kind, name), n in step.items() if kind == figure and kernel in (None, name)]
        return round(sum(own) / (MANY - FEW))

    figures = (
        "launches product_flops attention_flops elementwise_bytes other_bytes unaligned_products"
    )
    totals = {figure: total(figure) for figure in figures.split()}
    report = totals | {"step_ms": round(total("nanoseconds") / 1e6, 3)}
    if args.json:
        print(json.dumps(report))
        return
    print(f"{'kernel':20}{'launches':>9}{'GB':>9}{'ms':>9}")
    kernels = {name for figure, name in step if figure == "launches"}
    for kernel in sorted(kernels, key=lambda name: (-total("nanoseconds", name), name)):
        moved = total("elementwise_bytes", kernel) + total("other_bytes", kernel)
        ms = total("nanoseconds", kernel) / 1e6
        print(f"{kernel:20}{total('launches', kernel):9}{moved / 1e9:9.3f}{ms:9.3f}")
    print("", *(f"{figure:20}{value:,}" for figure, value in report.items()), sep="\n")


if __name__ == "__main__":
    main()
