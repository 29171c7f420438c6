import pytest

from bidwire.home.discovery import find_cluster, forget_cluster, record_cluster, require_cluster
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.transport.address import Address


def test_an_argument_beats_a_variable_which_beats_the_record(bidwire_home, monkeypatch):
    bidwire_home.mkdir(parents=True)
    record_cluster(Address("nats://127.0.0.1:1", "recorded"))
    assert find_cluster() == Address("nats://127.0.0.1:1", "recorded")
    monkeypatch.setenv("BIDWIRE_URL", "nats://127.0.0.1:2")
    assert find_cluster() == Address("nats://127.0.0.1:2")
    monkeypatch.setenv("BIDWIRE_PREFIX", "team")
    assert find_cluster("nats://127.0.0.1:3") == Address("nats://127.0.0.1:3", "team")


def test_with_no_cluster_known_the_error_says_how_to_get_one(bidwire_home):
    bidwire_home.mkdir(parents=True)
    record_cluster(Address("nats://127.0.0.1:1"))
    forget_cluster()
    assert find_cluster() is None
    with pytest.raises(ClusterError, match="bidwire up"):
        require_cluster()


@pytest.mark.parametrize(
    ("text", "said"), [('{"version": 2, "address": 1}', "newer Bidwire"), ('{"version": 1, "ad', "damaged")]
)
def test_an_unreadable_record_is_refused_and_left_alone(bidwire_home, text, said):
    bidwire_home.mkdir(parents=True)
    (bidwire_home / "cluster.json").write_text(text)
    with pytest.raises(ClusterError, match=said):
        find_cluster()
    assert (bidwire_home / "cluster.json").read_text() == text


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (("http://127.0.0.1:1", None, None), "not a NATS address"),
        (("127.0.0.1:1", "absent.creds", None), "does not exist"),
        (("127.0.0.1:1", None, "a.b"), "the prefix"),
    ],
)
def test_a_bad_setting_is_an_input_error(settings, said):
    with pytest.raises(InputError, match=said):
        find_cluster(*settings)
