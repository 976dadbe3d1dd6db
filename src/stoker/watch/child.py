"""Runs the user's command so that its input, output, signals and exit status are as they would be without us."""

import os
import queue
import re
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from stoker.watch.kernel import Counts, own_counts

PASSED_ON = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)
SPREAD_S = 0.1  # within which a signal to a whole job reaches all its processes


class Ending(NamedTuple):
    status: int  # the negative of its number, for a signal
    signalled: bool  # a signal came while the command ran
    counts: Counts  # of the command, and of all that it waited for


class _Bystander:
    """A process beside the command, which tells whether a signal went to them all or to Stoker alone.

    A terminal and Slurm signal all. To pass that on would signal the command twice, and cut its clean-up short.
    """

    def __init__(self) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        try:  # it ends with us, when its input closes
            self._process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def got(self, number: int) -> bool:
        with suppress(OSError):
            pending = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{self._process.pid}/status").read_text())
            return bool(pending and int(pending[1], 16) >> (number - 1) & 1)
        return False

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Starts the command, in our own process group, so that a terminal treats it as usual."""
        self._events = queue.SimpleQueue[int | None]()  # a signal, or None for the command's end
        wanted = [number for number in PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        self._before = {
            number: signal.signal(number, lambda got, _: self._events.put(got)) for number in wanted
        }
        self._bystander = _Bystander()
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError:
            self._close()
            raise
        self.pid = self._process.pid

    def _close(self) -> None:
        self._bystander.close()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _await_end(self) -> None:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self._events.put(None)

    def _next_event(self) -> int | None:
        while True:
            with suppress(
                queue.Empty
            ):  # a handler runs only when this thread wakes, whichever took the signal
                return self._events.get(timeout=SPREAD_S)

    def _pass_on(self, first: int) -> bool:
        """Passes on this signal, and those that came with it. Returns whether the command still runs."""
        time.sleep(SPREAD_S)
        events = dict.fromkeys([first, *(self._events.get() for _ in range(self._events.qsize()))])
        numbers = [number for number in events if number]
        for_all = [number for number in numbers if self._bystander.got(number)]
        for number in numbers:
            if number not in for_all:
                with suppress(OSError):
                    os.kill(self.pid, number)
        if for_all:  # a signal stays pending in it
            old, self._bystander = self._bystander, _Bystander()
            old.close()
        return None not in events

    def wait(self) -> Ending:
        threading.Thread(target=self._await_end, daemon=True).start()
        signalled = False
        while number := self._next_event():
            signalled = True
            if not self._pass_on(number):
                break
        before = own_counts()  # the kernel adds a child's counts to those of the process that reaps it
        status = self._process.wait()
        counts = own_counts() - before
        self._close()
        return Ending(status, signalled, counts)


def exit_like(status: int) -> NoReturn:
    """Ends this process as the command ended, and waits for no thread that a dead storage holds."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Runs the command in place of this process."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)
