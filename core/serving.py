"""What rolltap's servers share."""

import asyncio
import signal


def stop_signal() -> asyncio.Event:
    """Return an event that SIGINT or SIGTERM sets. From now on, neither ends the process."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
