"""These checks are pure: no test here opens a socket."""

# ruff: noqa: E501

import pytest

from bidwire_node.staging.url_rules import UrlRules
from bidwire_shared.errors import InputError


@pytest.mark.parametrize(
    ("rule", "covered", "others"),
    [
        ("Example.com", "http://example.com https://EXAMPLE.com.:8/a https://u:p@example.com/", "http://a.example.com http://example.com.test http://example.com@other.test s3://example.com/a"),
        ("*.example.com", "https://a.b.example.com/", "https://badexample.com/ https://example.com"),
        ("example.com:8080", "http://example.com:8080/a", "http://example.com/a"),
        ("https://example.com/data/", "https://example.com/data https://example.com:443/data/a?b", "http://example.com/data/a https://example.com/data2 https://example.com:8/data/a https://example.com/data/../a https://example.com/data/%2e%2e/a https://example.com/data/..%5ca https://example.com/data/%252e%252e/a"),
        ("bücher.example", "http://xn--bcher-kva.example/", "http://bucher.example/"),
        ("[::1]", "http://[::1]:8/", "http://[::2]/"),
        ("*", "https://example.com/", "s3://bucket/a ftp://example.com/"),
        ("s3://bucket/set/*", "s3://bucket/set s3://bucket/set/a?b#c", "s3://bucket s3://bucket/set2 s3://bucket2/set https://bucket/set"),
        ("s3://*", "s3://any", "https://any"),
    ],
)  # fmt: skip
def test_a_rule_covers_what_it_names_and_no_more(rule, covered, others):
    rules = UrlRules([rule])
    for address in covered.split():
        rules.check(address)
    for address in others.split():
        with pytest.raises(InputError):
            rules.check(address)


@pytest.mark.parametrize(
    "rule", ["ftp://example.com", "a*b", "example.com:x", "https://", "s3://", "a/b*", "a?b"]
)
def test_a_rule_that_cannot_be_read_names_its_flag(rule):
    with pytest.raises(InputError, match="--allow-url: cannot read"):
        UrlRules([rule])


@pytest.mark.parametrize(
    "peer",
    [
        "169.254.7.7",
        "fe80::7%eth0",
        "::ffff:169.254.7.7",
        "64:ff9b::a9fe:707",
        "2002:a9fe:707::",
        "fd00:ec2::254",
    ],
)
def test_a_name_may_never_lead_to_a_link_local_or_metadata_address(peer):
    with pytest.raises(InputError, match="link-local or cloud metadata"):
        UrlRules(["*", "data.example"]).check_peer("http://data.example/", peer)


def test_only_naming_a_link_local_address_opens_it():
    with pytest.raises(InputError, match="link-local"):
        UrlRules(["*"]).check_peer("http://169.254.7.7/", "169.254.7.7")
    UrlRules(["169.254.7.7"]).check_peer("http://169.254.7.7/", "169.254.7.7")


@pytest.mark.parametrize("peer", ["127.0.0.1", "10.1.2.3", "::1", "0.0.0.0", "::ffff:192.168.0.1"])
def test_a_private_address_needs_a_rule_that_names_the_host(peer):
    with pytest.raises(InputError, match="private"):
        UrlRules(["*"]).check_peer("http://data.example/", peer)
    UrlRules(["*", "data.example"]).check_peer("http://data.example/", peer)
