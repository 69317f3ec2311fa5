"""The `paramd` command of an installed package, and `python -m paramd`."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    """Becomes the program, so that signals and the exit status are its own."""
    # Python ignores these, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    # Not $PARAMD_SERVER, which may name this very command.
    os.execv(Path(__file__).parent / "bin" / "paramd", ["paramd", *sys.argv[1:]])


if __name__ == "__main__":
    main()
