"""The `[cluster]` section of a config."""

from rolltap.harness.worker import Pools


class ClusterSettings(Pools):
    """With no address, the run's own process is the one worker."""

    address: str | None = None
