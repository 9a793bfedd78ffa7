"""When a reward worker ends: with the trainer, and not on a signal that only asks the trainer to stop."""

import os
import select
import signal
import threading

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def survive_stop_signals() -> None:
    """Slurm signals every process of a job, which must not fail the last step. A reward's children still obey.

    An ignored signal would stay ignored in them. A handler is reset by exec, and by the hook below after a fork.
    """
    worker = os.getpid()

    def block() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def restore_defaults() -> None:
        if os.getppid() == worker:
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    # Blocked during the fork, or a child that is terminated at once would miss the signal.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)


def end_with_trainer(requests: int) -> None:
    """The trainer's end of the pipe closes even when it is killed in the middle of a request."""

    def watch() -> None:
        poller = select.poll()
        poller.register(requests, select.POLLHUP)
        poller.poll()
        kill_own_group()

    threading.Thread(target=watch, name="trainer watch", daemon=True).start()


def kill_own_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)
