"""The memory that one worker's requests may hold between them: as bodies, and as the objects parsed from those."""

import asyncio
import ctypes
import gc
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from coldrank.errors import OverloadError
from coldrank.http.footprint import footprint
from coldrank.http.settings import Settings
from coldrank.request import MAX_CANDIDATES

Result = TypeVar("Result")
_MIB = 1 << 20
SHORT_BODY = 1 << 16  # bytes; up to here a body needs no room, so no upload can keep it waiting
LONG_BODY = 1 << 18  # bytes; a shorter one is parsed in less time than a hand-over to a thread is worth
_HEAVY = 32 * _MIB  # of objects
_MOST_WAITING = 64  # each holds the first few hundred KiB of its body
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class NoRoomError(OverloadError):
    def __init__(self) -> None:
        super().__init__("too many large requests are under way")


class Budget:
    """A number of bytes to share out. Small amounts may also use `spare`, so that large ones cannot keep them out."""

    def __init__(self, capacity: int, spare: int) -> None:
        self.capacity, self._spare, self._used = capacity, spare, 0
        self.waiting: dict[asyncio.Event, int] = {}

    def try_to_take(self, size: int) -> bool:
        fits = self._used + size <= self.capacity + (self._spare if size <= self._spare // 4 else 0)
        self._used += size * fits
        return fits

    async def take(self, size: int) -> None:
        """Wait for room. The smallest amount gets the first try at whatever is given back."""
        while not self.try_to_take(size):
            if len(self.waiting) >= _MOST_WAITING:
                raise NoRoomError
            self.waiting[freed := asyncio.Event()] = size
            try:
                await freed.wait()
            finally:
                del self.waiting[freed]

    def give_back(self, size: int) -> None:
        self._used -= size
        if self.waiting:
            for freed in sorted(self.waiting, key=self.waiting.__getitem__):
                freed.set()


class RequestMemory:
    """It belongs to the event loop's thread. With the default settings its budgets add up to 400 MiB."""

    def __init__(self, settings: Settings) -> None:
        largest = max(settings.max_body_bytes, 32 * _MIB)
        self.bodies = Budget(2 * largest, spare=8 * _MIB)
        self.objects = Budget(19 * largest // 2, spare=24 * _MIB)
        self.most_entries = max(settings.max_candidates, MAX_CANDIDATES)
        self.longest_wait = settings.client_timeout_s
        self.parser = ThreadPoolExecutor(1, "coldrank-parse")  # parsing holds the interpreter, so one is enough
        if platform.libc_ver()[0] == "glibc":  # by default it learns to keep freed blocks of up to 32 MiB, per thread
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 4 * _MIB)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 16 * _MIB)


class Claim:
    """What one request holds of that memory, until its reply has gone."""

    waiting = False  # for room for its body
    _body = _objects = _arrays = 0

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory

    @property
    def is_heavy(self) -> bool:
        return self._objects > _HEAVY

    async def reserve_upload(self, size: int) -> None:
        """Room for a whole body before it is read, so that no two uploads can wait for each other."""
        self.waiting = True
        await self._memory.bodies.take(size)
        self.waiting, self._body = False, self._body + size

    def shrink_upload(self, size: int) -> None:
        """A body that did not declare its length took room for the longest."""
        if size < self._body:
            self._memory.bodies.give_back(self._body - size)
            self._body = size

    def is_in_the_way(self) -> bool:
        return bool(self._memory.bodies.waiting)

    async def reserve_objects(self, body: bytes) -> None:
        """Room to parse a long body. Refuses one for which there could never be room."""
        memory = self._memory
        size = await self.on_parser_thread(footprint, body, memory.objects.capacity, memory.most_entries)
        size = min(2 * size, memory.objects.capacity)  # as much again for the columns and the reply
        try:
            async with asyncio.timeout(memory.longest_wait):
                await memory.objects.take(size)
        except TimeoutError as error:
            raise NoRoomError from error
        self._objects = size
        if self.is_heavy:
            gc.disable()  # it would walk the new objects again and again, while the parser holds the interpreter

    def add_objects(self, size: int) -> None:
        """Count a short body that has been parsed already, before it joins a queue."""
        if not self._memory.objects.try_to_take(size):
            raise OverloadError("the queue is full")
        self._objects = size

    def add_arrays(self, size: int) -> None:
        """Count the memory that scoring will need, where the length of the body says nothing about that."""
        size = min(size, self._memory.objects.capacity - self._objects)
        if not self._memory.objects.try_to_take(size):
            raise NoRoomError
        self._arrays = size

    async def on_parser_thread(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._memory.parser, work, *arguments)

    def release(self) -> None:
        if self.is_heavy or self._body > _HEAVY // 8:
            asyncio.get_running_loop().call_soon(self._clean_up)  # by then the request's task has let go of it all
        else:
            self._give_back()

    def _clean_up(self) -> None:
        gc.collect()  # a refusal leaves the body and its objects in a cycle with the exception
        gc.enable()
        self._give_back()

    def _give_back(self) -> None:
        self._memory.bodies.give_back(self._body)
        self._memory.objects.give_back(self._objects + self._arrays)
