"""The `[cluster]` section of a config."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from rolltap.harness.worker import Pools


class ClusterSettings(Pools):
    """With no address, the run's own process is the one worker."""

    address: str | None = None
    resource: str | None = Field(default=None, min_length=1)  # only nodes that have it get workers
    workers_per_node: int = Field(default=1, ge=1)
    retries: int = Field(default=2, ge=0)
    wait_seconds: float = Field(default=300, gt=0)
    gateway_host: str | None = Field(default=None, min_length=1)
    gateway_workers: int = Field(default=1, ge=1)
    traces: str | None = Field(default=None, min_length=1)

    @field_validator("address")
    @classmethod
    def _of_a_head(cls, address: str | None) -> str | None:
        found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address or "", re.ASCII)
        if address not in (None, "auto") and not (found and 0 < int(found[1]) < 65536):
            raise ValueError("expected auto, or the Ray head's HOST:PORT. Start the run on a node of the cluster")
        return address

    @field_validator("gateway_host")
    @classmethod
    def _reachable(cls, host: str | None) -> str | None:
        if host in ("0.0.0.0", "::"):
            raise ValueError("workers connect to it, so name one address of this machine")
        return host

    @field_validator("traces")
    @classmethod
    def _folder_or_bucket(cls, place: str | None) -> str | None:
        if place is None or "://" not in place:
            return place and str(Path(place).expanduser().absolute())
        parts = urlsplit(place)
        if parts.scheme != "s3" or not parts.netloc:
            raise ValueError("expected a folder, or s3://BUCKET/PREFIX")
        if "@" in parts.netloc:
            raise ValueError("it is shown and saved, so give the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        return place
