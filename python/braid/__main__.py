"""Becomes the `braid` program."""

import os
import signal
import sys

from braid import command_path


def main() -> None:
    # Python ignores these, and every program that `braid run` starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command_path(), ["braid", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"braid: cannot run {command_path()}: {error.strerror}")


if __name__ == "__main__":
    main()
