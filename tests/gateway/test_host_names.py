"""A site can point its own name at 127.0.0.1, and so read a keyless server through the user's browser."""

import pytest

from scripted import running

KEY = "an-admin-key"


@pytest.mark.parametrize("path", ["/memory/ann/records", "/episodes/e1", "/metrics", "/v1/models"])
@pytest.mark.parametrize("host", ["page.example:8000", "localhost.example.com", "127.0.0.1.example.com", "[::2]:80"])
async def test_a_keyless_gateway_refuses_other_host_names(rig, path, host):
    async with rig.http.get(rig.url + path, headers={"Host": host}) as response:
        assert response.status == 403
        assert "ROLLTAP_ADMIN_KEY" in await response.text()


@pytest.mark.parametrize("host", ["localhost:9000", "LOCALHOST", "127.0.0.1:1", "[::1]:8000"])
async def test_a_keyless_gateway_answers_to_every_name_of_loopback(rig, host):
    async with rig.http.get(f"{rig.url}/v1/models", headers={"Host": host}) as response:
        assert response.status == 200


async def test_a_gateway_with_a_key_answers_to_any_name(codec_for, tmp_path):
    headers = {"Host": "gpu-box:8000", "Authorization": f"Bearer {KEY}"}
    async with (
        running(codec_for("smollm2"), tmp_path, admin_key=KEY) as rig,
        rig.http.get(f"{rig.url}/v1/models", headers=headers) as response,
    ):
        assert response.status == 200
