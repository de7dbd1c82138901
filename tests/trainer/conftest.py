import functools

import pytest

import tiny_runs


@pytest.fixture(scope="session")
def trained(tiny_model, tmp_path_factory):
    return functools.partial(tiny_runs.trained, tiny_runs.prepare(tmp_path_factory.mktemp("tiny"), tiny_model))
