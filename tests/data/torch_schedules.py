"""Write schedules/*.csv with PyTorch's own dumper: four stages, eight microbatches."""

from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from torch.distributed.pipelining import schedules

STAGES, MICROBATCHES = 4, 8
SCHEDULES: dict[str, Any] = {
    "interleaved": schedules.ScheduleInterleaved1F1B,
    "interleaved-zero-bubble": schedules.ScheduleInterleavedZeroBubble,
    "zb-v": schedules.ScheduleZBVZeroBubble,
    "dualpipe-v": schedules.ScheduleDualPipeV,
    "looped-bfs": schedules.ScheduleLoopedBFS,
}


def main() -> None:
    folder = Path(__file__).parent / "schedules"
    folder.mkdir(exist_ok=True)
    for name, schedule in SCHEDULES.items():
        # A table depends only on these sizes, so no process group is needed.
        own = [0, 2 * STAGES - 1 if name.endswith("-v") else STAGES]
        sizes = {"num_stages": 2 * STAGES, "group_size": STAGES, "group_rank": 0}
        built = schedule([MagicMock(stage_index=at, **sizes) for at in own], MICROBATCHES)
        built._dump_csv(str(folder / f"{name}.csv"), format="compute_only")
        if name == "zb-v":
            built._dump_csv(str(folder / f"{name}-comms.csv"), format="compute_comms")


if __name__ == "__main__":
    main()
