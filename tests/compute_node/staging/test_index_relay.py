"""The relay through which a build without credentials reaches the node's private index."""

import contextlib
import re

import urllib3

from bidwire_node.staging.environments.relay import Relay
from bidwire_node.staging.environments.uv_settings import RelayedSettings
from tests.package_index import PackageIndex, wheel


def test_it_passes_on_only_pages_and_the_packages_that_they_list():
    with contextlib.closing(PackageIndex()) as index, contextlib.closing(Relay()) as relay:
        index.add(wheel("alpha"), ("private.zip", b"code"))
        address = relay.address_of(index.url, index.user, index.password)
        [link] = re.findall('href="(.*?)"', urllib3.request("GET", f"{address}/alpha/").data.decode())
        assert urllib3.request("GET", link).data == wheel("alpha")[1]
        for other in f"{address}/../files/private.zip", f"{address}/%2e%2e/", f"{address}-other/alpha/":
            assert urllib3.request("GET", other).status == 404
        assert len(index.asked) == 2
        assert relay.in_real_names(f"at {address}") == f"at {index.url}"


def test_a_login_in_netrc_is_relayed_and_an_open_index_is_used_directly(tmp_path, monkeypatch):
    with contextlib.closing(PackageIndex()) as index, contextlib.closing(Relay()) as relay:
        index.add(wheel("alpha"))
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login {index.user} password {index.password}")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("UV_INDEX", f"lab={index.url} http://localhost:1/simple")
        monkeypatch.setenv("UV_PUBLISH_TOKEN", index.password)
        env = RelayedSettings({}, relay).write(tmp_path)
        private, public = env["UV_INDEX"].split()
        assert urllib3.request("GET", f"{private.removeprefix('lab=')}/alpha/").status == 200
        assert public == "http://localhost:1/simple"
        assert index.password not in str(env)
        assert "NETRC" not in env
