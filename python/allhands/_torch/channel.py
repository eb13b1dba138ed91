"""Messages from one rank to another.

A call on a communicator holds it until the call ends, yet PyTorch lets any number of sends and
receives be under way beside its collectives. So each direction between two ranks gets a
communicator and a lane of its own, when it is first used.
"""

import time
import zlib
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import Store

from .._errors import Error
from .._native import Communicator, Memory
from .lane import Lane
from .meeting import offer_id, take_id
from .tensors import memory

_SENDER, _RECEIVER = 0, 1
# Seconds. A sender may meet its receiver, send and leave before the receiver knows that they met.
_GRACE = 2.0
_Parts = list[tuple[Memory, int]]
_DTYPE_NUMBERS = {
    dtype: zlib.crc32(str(dtype).encode())
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPES = {number: dtype for dtype, number in _DTYPE_NUMBERS.items()}


class Envelope(NamedTuple):
    tag: int
    elements: int
    dtype: torch.dtype


class Channel:
    def __init__(self, store: Store, source: int, target: int, group: Communicator) -> None:
        self.lane = Lane(f"allhands {source} to {target}")
        self.error: Error | None = None
        """Why it no longer works."""
        self._store, self._key, self._group = store, f"{source}/{target}", group
        self._ranks = (source, target)
        self._communicator: Communicator | None = None
        self._words = array("q", [0, 0, 0])
        self._header = Memory(self._words, *self._words.buffer_info(), 0, self._words.itemsize)

    def send(self, tensor: Tensor, tag: int, patience: float | None) -> None:
        if self._communicator is None:
            self._guard(self._connect, _SENDER, lambda: True, patience)
        self._words[:] = array("q", [tag, tensor.numel(), _DTYPE_NUMBERS[tensor.dtype]])
        self._exchange([(self._header, _RECEIVER), (memory(tensor), _RECEIVER)], [], patience)

    def receive_envelope(
        self, is_wanted: Callable[[], bool], patience: float | None
    ) -> Envelope | None:
        """Gives up if the sender has never sent anything, and a message is no longer wanted."""
        if self._communicator is None:
            self._guard(self._connect, _RECEIVER, is_wanted, patience)
        if self._communicator is None:
            return None
        self._exchange([], [(self._header, _SENDER)], patience)
        tag, elements, dtype = self._words
        return Envelope(tag, elements, _DTYPES[dtype])

    def receive_contents(self, tensor: Tensor, patience: float | None) -> None:
        self._exchange([], [(memory(tensor), _SENDER)], patience)

    def fail(self, error: Error) -> None:
        """Ends what is under way, from any thread."""
        self.error = self.error or error
        if self._communicator is not None:
            self._communicator.abort()

    def close(self) -> None:
        self.lane.stop()
        if self._communicator is not None:
            self._communicator.close(None)

    def _connect(self, end: int, is_wanted: Callable[[], bool], patience: float | None) -> None:
        peer = self._ranks[1 - end]

        def goes_on() -> bool:
            self._check_group(peer)
            return is_wanted()

        if end == _SENDER:
            id: bytes | None = offer_id(self._store, [self._key])
        else:
            id = take_id(self._store, self._key, patience, goes_on)
        if id is not None:
            self._join(id, end, peer, patience)

    def _join(self, id: bytes, end: int, peer: int, patience: float | None) -> None:
        last_seen = time.monotonic()

        def check() -> None:
            nonlocal last_seen
            with suppress(Error):
                self._group.check(peer)
                last_seen = time.monotonic()
            self._check_group(peer if time.monotonic() > last_seen + _GRACE else None)

        self._communicator = Communicator(id, end, 2, None, [], patience, check)

    def _check_group(self, peer: int | None) -> None:
        """Until the two ranks have met, only the group can tell that one never will."""
        try:
            self._group.check(peer)
        except Error as error:
            self.fail(error)
        if self.error is not None:
            raise self.error

    def _exchange(self, sends: _Parts, receives: _Parts, patience: float | None) -> None:
        assert self._communicator is not None
        self._guard(self._communicator.exchange, sends, receives, None, patience)

    def _guard(self, step: Callable[..., None], *arguments: object) -> None:
        """Keeps the first error, with the ranks by which the group knows the two ends."""
        if self.error is None:
            try:
                return step(*arguments)
            except Error as error:
                self.fail(self.error or self._translated(error))
            except BaseException as error:
                # The message may be half sent.
                self.fail(Error(f"an earlier message was cut short by {error!r}"))
                raise
        assert self.error is not None
        raise self.error

    def _translated(self, error: Error) -> Error:
        source, target = self._ranks
        note = "" if error.peer is None else " (0 and 1 in what follows)"
        error.args = (f"a message from rank {source} to rank {target}{note}: {error}",)
        error.rank = None if error.rank is None else self._ranks[error.rank]
        error.peer = None if error.peer is None else self._ranks[error.peer]
        return error
