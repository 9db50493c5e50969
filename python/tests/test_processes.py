"""One script as a process for each stage, and what only a whole process can show."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("rank.py")


def run(
    task: str, folder: Path, ranks: int = 1, launcher: str = "launch"
) -> subprocess.CompletedProcess[str]:
    launchers = {
        "launch": ["-m", "sternwheel", "launch", f"--procs={ranks}", "--", sys.executable],
        "torchrun": [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ],
    }
    command = [sys.executable, *(launchers[launcher] if ranks > 1 else []), SCRIPT, task, folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)


@pytest.mark.parametrize(
    ("task", "ranks", "launcher"),
    [
        ("matches", 2, "torchrun"),
        ("matches", 4, "launch"),
        ("on_meta", 2, "launch"),
        ("unseeded", 2, "launch"),
        ("refusals", 2, "launch"),
        ("interrupted", 1, "launch"),
        ("interrupted", 2, "launch"),
    ],
)
def test_a_script(task: str, ranks: int, launcher: str, tmp_path: Path) -> None:
    ended = run(task, tmp_path, ranks, launcher)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count(f"{task} is done") == ranks


def test_a_dead_rank_is_named_and_the_job_resumes_on_other_stages(tmp_path: Path) -> None:
    killed = run("resumes", tmp_path, 3)
    assert "rank 2 was ended by SIGKILL" in killed.stderr and "lost rank 2" in killed.stderr
    resumed = run("resumes", tmp_path)
    assert resumed.returncode == 0, resumed.stderr
