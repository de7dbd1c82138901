"""`rolltap doctor` says yes only to what works."""

import re
import shutil

import pytest

from containers import image
from rolltap.sandbox.backends.docker_cli import find_engine


def test_an_engine_that_answers_but_starts_no_container_runs_no_image(cli, tmp_path, monkeypatch):
    image()
    engine = find_engine("auto")
    if engine.name != "podman":
        pytest.skip("needs Podman")
    assert re.search(r"name an image +yes", cli("doctor").stdout)
    (tmp_path / "containers.conf").write_text(f'[engine]\nruntime = "{shutil.which("false")}"\n')
    monkeypatch.setenv("CONTAINERS_CONF", str(tmp_path / "containers.conf"))
    assert re.search(
        r"name an image +no .*podman is installed, but cannot run a container", cli("doctor").stdout, re.DOTALL
    )
