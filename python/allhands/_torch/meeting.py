"""How ranks find each other through PyTorch's store."""

import time
from collections.abc import Callable, Iterable

from torch.distributed import Store

from .. import _native
from .._errors import Timeout

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05


def offer_id(store: Store, keys: Iterable[str]) -> bytes:
    """Makes an id, and leaves a copy under each of `keys`."""
    id = _native.unique_id(False)
    for key in keys:
        store.set(key, id.hex())
    return id


def take_id(
    store: Store, key: str, timeout: float | None, is_wanted: Callable[[], bool] = lambda: True
) -> bytes | None:
    """Waits for the id under `key`, for as long as it is wanted.

    It polls, because a store that waits blocks other threads and ignores Ctrl-C. The key is
    removed, because PyTorch gives a later group the same prefix.
    """
    start, pause = time.monotonic(), _FIRST_PAUSE
    while is_wanted():
        if store.check([key]):
            id = bytes.fromhex(store.get(key).decode())
            store.delete_key(key)
            return id
        if timeout is not None and time.monotonic() - start >= timeout:
            raise Timeout(f"meeting the other ranks timed out after {timeout:g} s")
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return None


def join_group(
    store: Store, rank: int, size: int, timeout: float
) -> tuple[_native.Communicator, bytes]:
    """The communicator of a process group, and the id from which it was made."""
    if rank == 0:
        id: bytes | None = offer_id(store, (f"id/{other}" for other in range(1, size)))
    else:
        id = take_id(store, f"id/{rank}", timeout)
    assert id is not None
    return _native.Communicator(id, rank, size, None, [], timeout, None), id
