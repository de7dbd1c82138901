"""Tell a package's upgrade from an edit to its files: an installer also replaces its own list of those files."""

import csv
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from rolltap.sandbox.backends.docker_cli import Engine

MANIFEST = re.compile(r"/var/lib/dpkg/info/[^/]+\.list|.*\.dist-info/RECORD|.*/conda-meta/[^/]+\.json")
_PRINT_EACH = r"""
while IFS= read -r path; do
  if [ -f "$path" ]; then printf '\0%s\0' "$path"; cat "$path"; fi
done
"""


def upgraded_files(engine: Engine, image: str, changes: Mapping[str, str]) -> set[str]:
    """List the files of the image's packages that dpkg, pip or conda has since upgraded or removed.

    The lists are read from the image as it was, so the agent cannot add to them.
    """
    listed = "".join(f"{path}\n" for path in replaced_manifests(changes)).encode(errors="surrogateescape")
    if not listed:
        return set()
    _, *parts = engine.run_once(image, [], ["/bin/sh", "-c", _PRINT_EACH], stdin=listed).split("\0")
    manifests = zip(parts[::2], parts[1::2], strict=False)
    return {file for path, text in manifests for file in files_in(path, text)}


def replaced_manifests(changes: Mapping[str, str]) -> Iterator[str]:
    for path, kind in changes.items():
        if kind == "D" and path.endswith(".dist-info"):  # a deleted folder's files are not listed
            yield f"{path}/RECORD"
        elif kind != "A" and MANIFEST.fullmatch(path):
            yield path


def files_in(manifest: str, text: str) -> list[str]:
    """Read the absolute paths in one package's list of files."""
    if manifest.endswith(".list"):  # it may say /bin and /lib, which are links into /usr
        return [prefix + path for path in text.splitlines() for prefix in ("", "/usr")]
    names = []
    with suppress(ValueError, LookupError, csv.Error):
        if manifest.endswith(".json"):
            names = json.loads(text)["files"]
        else:
            names = [row[0] for row in csv.reader(text.splitlines()) if row]
    return [posixpath.normpath(posixpath.join(manifest, "../..", name)) for name in names]
