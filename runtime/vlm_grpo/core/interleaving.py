"""Runs many tasks that mostly wait. Their own code runs on the calling thread, and their waits on others."""

from collections.abc import Callable, Generator, Sequence
from multiprocessing.pool import ThreadPool
from queue import Empty, SimpleQueue
from typing import Any

from vlm_grpo.core.interrupts import StopRequest

# A task yields each call that blocks, and receives its result.
Task = Generator[Callable[[], Any], Any, None]
_MAX_THREADS = 256


def interleave(tasks: Sequence[Task], stop: StopRequest) -> None:
    """Returns when all tasks have ended. The first error is raised at once, and abandons the other tasks."""
    finished: SimpleQueue[tuple[Task, Any, BaseException | None]] = SimpleQueue()

    def wait(task: Task, call: Callable[[], Any]) -> None:
        try:
            finished.put((task, call(), None))
        except BaseException as error:  # noqa: BLE001 - the calling thread raises it
            finished.put((task, None, error))

    for task in tasks:
        finished.put((task, None, None))
    left = len(tasks)
    with ThreadPool(max(1, min(left, _MAX_THREADS))) as threads:
        while left:
            stop.check()
            try:
                task, result, error = finished.get(timeout=0.2)
            except Empty:
                continue
            if error:
                raise error
            try:
                threads.apply_async(wait, (task, task.send(result)))
            except StopIteration:
                left -= 1
