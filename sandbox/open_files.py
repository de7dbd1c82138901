"""Let a run hold as many open files as its episodes need."""

import resource

OPEN_FILES = 65_536  # no higher: a container's hard limit may be a billion, and some programs loop over it


def raise_open_file_limit(at_most: int = OPEN_FILES) -> None:
    """An outside agent takes about ten descriptors for its whole episode, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = at_most if hard == resource.RLIM_INFINITY else min(at_most, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
