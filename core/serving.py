"""What rolltap's servers share."""

import asyncio
import os
import signal
from contextlib import suppress


def stop_signal() -> asyncio.Event:
    """Return an event that SIGINT or SIGTERM sets. From now on, neither ends the process."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def yield_the_cores() -> None:
    """Let this process, and all that it starts later, run only on cores that nothing else wants.

    Niceness alone still makes a waking server wait for its turn. It is for the kernels that refuse the idle policy.
    """
    for thread_id in map(int, os.listdir("/proc/self/task")):  # each thread has its own priority
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread_id, 19)
            os.sched_setscheduler(thread_id, os.SCHED_IDLE, os.sched_param(0))
