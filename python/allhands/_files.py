"""Where the wheel keeps what C programs need."""

import os


def include_dir() -> str:
    """The directory of `nccl.h`."""
    return os.path.join(os.path.dirname(__file__), "include")


def library_dir() -> str:
    """The directory of `libnccl.so.2`."""
    return os.path.join(os.path.dirname(__file__), "lib")
