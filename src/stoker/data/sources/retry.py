"""Asking a remote storage again when it refuses, and counting how often."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from stoker.data.source import Place

T = TypeVar("T")

RETRY_FOR_S = 60.0
FIRST_CONTACT_S = 5.0  # a server that has never answered is a wrong address, more likely than a busy one
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 5.0


# Each gives the retries of one client in this process.
counters: list[Callable[[], int]] = []


def all_retries() -> int:
    return sum(counter() for counter in counters)


class RemoteError(OSError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.strerror = reason


class Missing(RemoteError):
    pass


class Refused(RemoteError):
    """The server is busy, and may take the same request later."""


class Dropped(Refused):
    """The server did not answer at all."""


class Retrier:
    """Threads share one. `explain` turns a client library's error into ours, and returns others as they are."""

    def __init__(self, place: Place, explain: Callable[[Exception], Exception]) -> None:
        self.count = 0
        self.limit_s = float(place.options.get("retry_for", RETRY_FOR_S))
        self._explain = explain
        self._answered = False
        self._counting = threading.Lock()
        counters.append(lambda: self.count)

    def once(self, request: Callable[[], T]) -> T:
        try:
            result = request()
        except Exception as error:
            raise self._explain(error) from None
        self._answered = True
        return result

    def __call__(self, request: Callable[[], T]) -> T:
        first_refusal, pause_s = None, FIRST_PAUSE_S
        while True:
            try:
                return self.once(request)
            except Refused as error:
                first_refusal = first_refusal or time.monotonic()
                self._answered |= not isinstance(error, Dropped)
                limit_s = self.limit_s if self._answered else min(self.limit_s, FIRST_CONTACT_S)
                if (left_s := first_refusal + limit_s - time.monotonic()) <= 0:
                    raise RemoteError(f"{error}; gave up after trying for {limit_s:g} s") from None
            time.sleep(min(left_s, random.uniform(pause_s / 2, pause_s)))
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            with self._counting:
                self.count += 1
