"""Run the MNIST job as 2 stages x 2 replicas under real launchers, and compare it with one process.

It needs Linux, root and iproute2, and moves into a network namespace of its own. torchrun and Paddle's
launcher come from this interpreter (`pip install torch paddlepaddle setuptools`). Slurm comes from
Debian's slurmctld, slurmd, slurm-client and munge, and is started here for the length of the check.

    cargo build && python3 scripts/check_launchers.py
"""

import argparse
import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSIDE = "STERNWHEEL_CHECK_NAMESPACE"
SETTINGS = ["train.steps=30", "parallel.device=cpu", "output.weights=weights"]
TORCHRUN = f"{sys.executable} -m torch.distributed.run --nproc-per-node 4 --master-addr 127.0.0.1"
# The first time, rank 1 is killed once there is a checkpoint. The second time, there must be one.
UNLUCKY = """if [ $TORCHELASTIC_RESTART_COUNT = 1 ]; then [ -d saves/step-00000002 ] || exit 1
elif [ $RANK = 1 ]; then { until [ -d saves/step-00000002 ]; do :; done; kill -s KILL $$; } & fi
exec sternwheel "$@" --set=checkpoint.dir=saves --set=checkpoint.every=2 --set=checkpoint.keep=99"""
LAUNCHERS = {
    "torchrun": f"{TORCHRUN} --no-python",
    "torchrun-restart": f"{TORCHRUN} --max-restarts 1 --no-python sh -c",
    "paddle": f"{sys.executable} -m paddle.distributed.launch --nproc_per_node 4",
    "mpirun": "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 4",
    "mpiexec": "mpiexec.mpich -n 4",
    "srun": "srun --ntasks 4",
    "sbatch": f"sbatch --wait --nodes 1 --gpus-per-node 0 {ROOT / 'examples/train.sbatch'}",
}

SLURM_CONF = """
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=32
PartitionName=all Nodes={host} Default=YES
"""


@contextlib.contextmanager
def slurm() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as daemons:
        Path(folder, "key").write_bytes(secrets.token_bytes(64))
        conf = Path(folder, "slurm.conf")
        conf.write_text(SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=folder))
        os.environ["SLURM_CONF"] = str(conf)
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = daemons.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            daemons.callback(daemon.terminate)
            time.sleep(1)
        yield


def weights_from(command: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=120, check=False
        )
        if done.returncode:
            logs = "".join(path.read_text() for path in Path(folder).glob("slurm-*.out"))
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}{logs}")
        return Path(folder, "weights").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launchers", nargs="*", help=f"of {', '.join(LAUNCHERS)}; default: all")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/debug/sternwheel")
    args = parser.parse_args()
    if unknown := set(args.launchers) - set(LAUNCHERS):
        parser.error(f"unknown launchers: {sorted(unknown)}")
    if INSIDE not in os.environ:
        os.environ[INSIDE] = "1"
        os.execvp("unshare", ["unshare", "--net", "--uts", sys.executable, *sys.argv])
    socket.sethostname("localhost")
    # Some launchers want an address besides loopback's.
    for command in (
        "link set lo up",
        "link add near up type veth peer name far",
        "link set far up",
        "address add 10.77.0.1/24 dev near",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    os.environ["STERNWHEEL_SECRET"] = secrets.token_hex()
    os.environ["PATH"] = f"{args.binary.resolve().parent}:{os.environ['PATH']}"

    job = ["mnist", *(f"--set={setting}" for setting in SETTINGS)]
    expected = weights_from(["sternwheel", "train", *job, "--set=parallel.replicas=2"])
    for name in args.launchers or LAUNCHERS:
        scripts = {"sbatch": [], "torchrun-restart": [UNLUCKY, "sh", "train"]}
        program = scripts.get(name, ["sternwheel", "train"])
        with slurm() if name in ("srun", "sbatch") else contextlib.nullcontext():
            if weights_from([*LAUNCHERS[name].split(), *program, *job]) != expected:
                sys.exit(f"FAILED: {name} gives other weights than one process")
        print(f"ok: {name} gives the weights of one process", flush=True)


if __name__ == "__main__":
    main()
