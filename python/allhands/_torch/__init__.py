"""The `torch.distributed` backend called "allhands", for CPU tensors."""

from typing import Any

NAME = "allhands"


def register() -> None:
    """The entry point. Every `import torch` may call it, so it loads nothing more."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _backend_options: object) -> Any:
    from .group import create

    return create(options)
