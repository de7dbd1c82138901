"""`rolltap doctor` says yes only to what works."""

import re

from containers import stand_in_engine


def test_a_docker_client_with_no_daemon_runs_no_image(cli, tmp_path, monkeypatch):
    state = stand_in_engine(tmp_path / "engine", monkeypatch)
    assert re.search(r"name an image +yes", cli("doctor").stdout)
    (state / "no daemon").touch()
    assert re.search(r"name an image +no +docker is installed, but", cli("doctor").stdout)
