"""Tokens and credentials files as they are stored, pasted and mistyped."""

import io
import shutil
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from bidwire.cli.commands.doctor import doctor
from bidwire.home.discovery import find_cluster, keep_token, record_cluster
from bidwire.home.tokens import Token, given_token, parse_token
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.access.daemon_address import node_address, node_cluster, requester_address
from bidwire.local.nats.listening import url_for_tokens
from bidwire.up.plan import Child, Plan, read_plan
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.credentials import Credentials

FIXTURES = Path(__file__).with_name("fixtures")
SECRET = "not-a-real-password"
ADA = Token("tls://192.0.2.1:4222", "bidwire", "client", "ada", "client.ada", SECRET, True, b"\x30\x00")
TEXT = ADA.encode()


def node_token(name, url="nats://127.0.0.1:1"):
    return Token(url, "bidwire", "node", name, f"node.{name}", SECRET)


def test_the_first_format_of_a_token_is_still_read():
    assert given_token(str(FIXTURES / "token_1")) == ADA


def test_the_first_format_of_a_roster_is_still_read(tmp_path):
    (tmp_path / "access").mkdir()
    shutil.copy(FIXTURES / "roster_1.json", tmp_path / "access" / "roster.json")
    access = LocalIssuer(tmp_path).access_list()
    assert access.token(access.members[0]) == ADA
    assert (access.builtin.owner.user, access.builtin.requester.store.user) == (
        "grace",
        "requester.store",
    )


def test_the_first_format_of_a_credentials_file_is_still_read():
    found = find_cluster("127.0.0.1:1", str(FIXTURES / "credentials_1.json")).for_store().credentials
    assert found == Credentials(user="store", password=SECRET, ca=str(FIXTURES / "ca.pem"), tls_name="nats")


def test_the_first_format_of_the_record_is_still_read(bidwire_home):
    bidwire_home.mkdir(parents=True)
    shutil.copy(FIXTURES / "cluster_1.json", bidwire_home / "cluster.json")
    found = find_cluster()
    assert (found.url, found.name, found.credentials.password) == ("nats://127.0.0.1:1", "grace", SECRET)


def test_the_first_format_of_a_plan_is_still_read(tmp_path):
    shutil.copy(FIXTURES / "plan_1.json", tmp_path / "plan.json")
    server = Child("nats-server", ["nats-server", "--port", "4222"], "/state/up/nats.log")
    files, flags = ["/state/cluster.json"], ["--name=a"]
    assert read_plan(tmp_path) == Plan(1, 4222, "json", [server], "a", "/state/nodes/a", files, flags)


@pytest.mark.parametrize(
    ("text", "said"), [('{"version": 3}', "newer Bidwire"), ('{"version": 1, "url', "damaged")]
)
def test_an_unreadable_roster_is_refused_and_left_alone(tmp_path, text, said):
    (tmp_path / "access").mkdir()
    (tmp_path / "access" / "roster.json").write_text(text)
    with pytest.raises(ClusterError, match=said):
        LocalIssuer(tmp_path).prepare("nats://127.0.0.1:1", "nats://127.0.0.1:1", "bidwire")
    assert (tmp_path / "access" / "roster.json").read_text() == text


@pytest.mark.parametrize(
    "saved",
    [
        f"{TEXT}\r\n".encode("utf-8-sig"),
        f"{TEXT}\r\n".encode("utf-16"),
        f'  "{TEXT}"\n'.encode(),
        textwrap.fill(TEXT, 40, subsequent_indent="  ").encode(),
    ],
)
def test_a_token_is_read_however_it_was_saved(tmp_path, monkeypatch, saved):
    (tmp_path / "token").write_bytes(saved)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(saved)))
    assert given_token(str(tmp_path / "token")) == given_token("-") == ADA
    assert find_cluster(credentials=str(tmp_path / "token")).credentials == ADA.address().credentials


@settings(max_examples=50)
@given(st.integers(0, len(TEXT) - 1), st.integers(1, len(TEXT)), st.text(max_size=2))
def test_a_spoiled_token_is_refused_without_being_shown(start, length, inserted):
    spoiled = TEXT[:start] + inserted + TEXT[start + length :]
    try:
        assert given_token(spoiled if spoiled != "-" else "") == ADA
    except InputError as error:
        assert not any(TEXT[at : at + 12] in error.message for at in range(len(TEXT) - 12))


def test_a_newer_token_asks_for_an_upgrade():
    with pytest.raises(InputError, match="newer Bidwire"):
        parse_token(TEXT.replace("bidwire1-", "bidwire2-"), "the token")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f'{{"user": "a", "pasword": "{SECRET}"}}', "unknown field `pasword`"),
        (f'{{"user": "a", "password": "{SECRET}",}}', "not valid"),
        (f'{{"password": "{SECRET}"}}', "both user and password"),
        (f'{{"token": "{SECRET}", "nkey": "{SECRET}"}}', "keep one"),
        (f'{{"cert": "a", "key": "-----BEGIN {SECRET}"}}', "must name a file"),
        ('{"version": 2, "new": 1}', "newer Bidwire"),
        (SECRET, "holds no credentials"),
        (SECRET * 10_000, "over 64 KiB"),
    ],
    ids=range(8),
)
def test_a_bad_credentials_file_is_named_and_not_quoted(tmp_path, text, said):
    (tmp_path / "mine").write_text(text)
    with pytest.raises(InputError, match=said) as error:
        find_cluster("127.0.0.1:1", str(tmp_path / "mine"))
    assert "mine" in error.value.message and SECRET not in error.value.message


@pytest.mark.parametrize("variable", ["BIDWIRE_CREDENTIALS", "BIDWIRE_URL"])
def test_a_token_in_the_wrong_place_is_not_shown(monkeypatch, variable):
    monkeypatch.setenv(variable, TEXT)
    with pytest.raises(InputError, match="BIDWIRE_TOKEN") as error:
        find_cluster()
    assert TEXT[:20] not in error.value.message


@pytest.mark.parametrize("variable", ["BIDWIRE_CREDENTIALS", "BIDWIRE_NATS_CREDS"])
@pytest.mark.parametrize("contents", ['{"token": "%s"}', "-----BEGIN NATS USER JWT-----\n%s", "SU%s"])
def test_credentials_in_place_of_their_path_are_not_shown(monkeypatch, variable, contents):
    monkeypatch.setenv(variable, contents % ("A" * 56))
    with pytest.raises(InputError, match="its contents") as error:
        find_cluster("127.0.0.1:1")
    assert "AAAA" not in error.value.message


@pytest.mark.parametrize("url", [f"a:{SECRET}@h", f"a:{SECRET},x@h", f"a:x/{SECRET}@h", f"{SECRET}@h,a:b@i"])
def test_an_address_never_shows_its_password(url):
    address = Address(url, credentials=ADA.address().credentials)
    assert SECRET not in f"{address} {address!r} {ADA!r}"


def test_recorded_credentials_go_only_to_their_own_cluster():
    keep_token(ADA)
    assert find_cluster().credentials == find_cluster(ADA.url).credentials == ADA.address().credentials
    assert find_cluster("tls://192.0.2.2:4222").credentials == Credentials()


def test_the_cluster_of_up_comes_before_a_joined_one_and_a_token_before_both(monkeypatch):
    keep_token(ADA)
    record_cluster(Address("nats://127.0.0.1:1"))
    assert find_cluster().url == "nats://127.0.0.1:1"
    monkeypatch.setenv("BIDWIRE_TOKEN", ADA.at("tls://127.0.0.1:2").encode())
    assert find_cluster().url == "tls://127.0.0.1:2"
    assert find_cluster("tls://127.0.0.1:3").credentials == ADA.address().credentials


def test_each_role_is_told_when_its_credentials_are_another_roles():
    keep_token(node_token("a"))
    with pytest.raises(ClusterError, match=r"only as the node 'a'.*invite client"):
        find_cluster()
    keep_token(ADA)
    with pytest.raises(BidwireError, match=r"are a client's.*invite node"):
        node_address(find_cluster(), "a", may_admit=True)
    with pytest.raises(InputError, match="are a client's"):
        requester_address(None, None, None)


def test_a_joined_node_is_found_by_its_name_or_by_being_the_only_one():
    keep_token(node_token("a"))
    assert node_cluster(None, None, None, None).name == "a"
    with pytest.raises(InputError, match="for the node 'a', not 'b'"):
        node_address(node_cluster(None, None, None, "b"), "b", may_admit=True)
    keep_token(node_token("b", "nats://127.0.0.1:2"))
    assert node_cluster(None, None, None, "b").url == "nats://127.0.0.1:2"
    with pytest.raises(InputError, match="'a', 'b': choose one with --name"):
        node_cluster(None, None, None, None)


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("head.example", "tls://head.example:4222"),
        (" nats://head.example:9/", "tls://head.example:9"),
        ("2001:db8::1", "tls://[2001:db8::1]:4222"),
        ("[2001:db8::1]:9", "tls://[2001:db8::1]:9"),
    ],
)
def test_a_token_can_name_another_address_and_stays_tls(typed, url):
    assert url_for_tokens(ADA.url, typed) == url


@pytest.mark.parametrize("typed", ["", "a:b", "a:0", "a,b", "a b", "me@a", "a/b"])
def test_a_bad_address_for_a_token_is_refused(typed):
    with pytest.raises(InputError, match="HOST:PORT"):
        url_for_tokens(ADA.url, typed)


def test_doctor_on_a_machine_that_is_only_a_node_says_where_to_run_it():
    keep_token(node_token("a"))
    result = CliRunner().invoke(doctor)
    assert result.exit_code == 1 and "run `bidwire doctor` on the head" in result.stdout
    assert "token" not in result.stdout
