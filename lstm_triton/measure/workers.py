"""Jobs in child processes, with time limits: a CUDA fault poisons its process, and a kernel can hang."""

import math
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

Setting = Callable[[], AbstractContextManager[Any]]


@dataclass
class Outcome:
    job: Any
    value: Any = (
        None  # what the function returned or, of a generator, the last thing it yielded, even if it then failed
    )
    failure: str = ""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _end_with_parent() -> None:
    """Also when the parent was killed outright, and could not clean up."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(connection: Connection, setting: Setting) -> None:
    os.setsid()  # a group of its own, so that the compilers that it starts are ended with it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with setting(), suppress(EOFError, ConnectionError):
        while True:
            function, job = connection.recv()
            try:
                result = function(job)
                for value in result if isinstance(result, Generator) else [result]:
                    connection.send(("value", value))
            except Exception as error:
                connection.send(("failure", one_line(error)))
            else:
                connection.send(("done", None))


class _Worker:
    def __init__(self, setting: Setting) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, setting), daemon=True)
        # The child inherits this, so Ctrl-C is the parent's to report even while the child is still importing.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        theirs.close()

    def begin(self, function: Callable[[Any], Any], job: Any) -> None:
        self.outcome, self.started = Outcome(job), time.monotonic()
        with suppress(ConnectionError):  # `finished` reports a process that has died
            self.connection.send((function, job))

    def finished(self, timeout: float) -> bool:
        try:
            while self.connection.poll():
                kind, content = self.connection.recv()
                if kind != "value":
                    self.outcome.failure = content or ""
                    return True
                self.outcome.value = content
        except (EOFError, ConnectionError):
            self.process.join(5)
            self.outcome.failure = f"its process died with status {self.process.exitcode}"
            return True
        if time.monotonic() - self.started >= timeout:
            self.outcome.failure = f"still running after {timeout:.0f} s"
        return bool(self.outcome.failure)

    def stop(self) -> None:
        assert self.process.pid is not None
        self.process.kill()
        with suppress(ProcessLookupError, PermissionError):  # it had no group yet, or nothing is left in it
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join(10)
        self.connection.close()


class Workers:
    """Up to `count` processes, each inside `setting()`. One is replaced only after a job fails, as starting is slow.

    `deadline` is a time of `time.monotonic()`.
    """

    def __init__(self, count: int, deadline: float = math.inf, setting: Setting = nullcontext) -> None:
        self.count, self.deadline, self.setting = count, deadline, setting
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        for workers in (self._idle, self._busy):
            while workers:
                workers.pop().stop()

    def run(self, function: Callable[[Any], Any], jobs: Iterable[Any], timeout: float) -> Iterator[Outcome]:
        """Outcomes as they come. Jobs that the deadline cuts short, or leaves waiting, have none."""
        waiting = deque(jobs)
        while (waiting or self._busy) and time.monotonic() < self.deadline:
            while waiting and len(self._busy) < self.count:
                self._busy.append(worker := self._idle.pop() if self._idle else _Worker(self.setting))
                worker.begin(function, waiting.popleft())
            wake = min(self.deadline, *(each.started + timeout for each in self._busy))
            wait([each.connection for each in self._busy], min(max(wake - time.monotonic(), 0), 60))
            for worker in [each for each in self._busy if each.finished(timeout)]:
                self._busy.remove(worker)
                if worker.outcome.failure:
                    worker.stop()
                else:
                    self._idle.append(worker)
                yield worker.outcome
        while self._busy:
            self._busy.pop().stop()


def in_this_process(function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Outcome]:
    """Survives an exception, but no fault and no hang."""
    for job in jobs:
        try:
            yield Outcome(job, function(job))
        except Exception as error:
            yield Outcome(job, failure=one_line(error))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
