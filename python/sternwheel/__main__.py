"""The `sternwheel` command."""

import signal
import sys

from . import _native


def main() -> None:
    """Runs the command line, and exits with its status."""
    # Python's own handler would only set a flag, which nothing reads until the command is over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(["sternwheel", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
