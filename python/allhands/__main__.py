"""The `allhands` command."""

import os
import signal
import sys

from . import _native, library_dir


def main() -> int:
    # Undo what the interpreter did: it would never get to run its handler, and the programs that
    # `run` starts would inherit the ignored signal.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    library = os.path.join(library_dir(), "libnccl.so.2")
    return _native.run_command(sys.executable, library, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
