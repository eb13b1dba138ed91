"""The two forms in which PyTorch takes a backend."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as BackendBase

from .methods import Methods


class ProcessGroup(Methods, dist.ProcessGroup):
    """A whole group. `torch.distributed` calls it directly, which is quickest, and hands its users
    the very `Work` that it returns."""

    group_name = group_desc = ""
    supports_coalescing = supports_splitting = False
    _device_types = [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        # PyTorch asks about the GPU of the default group too, even for a group on CPUs.
        return self

    def getGroupName(self) -> str:
        return self.group_name

    def setGroupName(self, name: str) -> None:
        self.group_name = name

    def getGroupDesc(self) -> str:
        return self.group_desc

    def setGroupDesc(self, description: str) -> None:
        self.group_desc = description

    _set_group_name, _set_group_desc = setGroupName, setGroupDesc

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(timeout)


class Backend(Methods, BackendBase):
    """The CPU half of a group such as "cpu:allhands,cuda:nccl"."""

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(opts.timeout)


def create(options: Any) -> ProcessGroup | Backend:
    # Only a PyTorch that can take a `Backend` from Python says which group it is for.
    group = getattr(options, "process_group", None)
    is_shared = group is not None and group._get_backend_name() != "custom"
    rank, size = options.group_rank, options.group_size
    backend = Backend(rank, size) if is_shared else ProcessGroup(rank, size)
    backend.connect(options.store, rank, size, options.timeout)
    return backend
