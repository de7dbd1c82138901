import asyncio

import pytest

from planted import plant


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """A folder of tool-using episodes that went through a real gateway, and the fault that was planted in each."""
    folder = tmp_path_factory.mktemp("planted")
    return folder, asyncio.run(plant(folder, 10))
