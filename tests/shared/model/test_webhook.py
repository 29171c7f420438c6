"""Which webhooks a cluster's list allows. Nothing here connects to anything."""

import pytest

from bidwire_shared.errors import InputError
from bidwire_shared.model.webhook import check_allowed, parse_allowed

RULES = [parse_allowed("https://chat.example/hooks/lab/"), parse_allowed("http://push.example:8080")]


@pytest.mark.parametrize(
    "address",
    [
        "https://chat.example/hooks/lab/s3cr3t",
        "https://CHAT.example.:443/hooks/lab?auth=s3cr3t",
        "http://ada:s3cr3t@push.example:8080/topic",
    ],
)
def test_an_address_at_or_below_an_entry_is_allowed(address):
    assert check_allowed(address, RULES).origin in {rule.origin for rule in RULES}


@pytest.mark.parametrize(
    "address",
    [
        "http://chat.example/hooks/lab/s3cr3t",
        "https://chat.example:444/hooks/lab/s3cr3t",
        "https://chat.example/hooks/laboratory/s3cr3t",
        "https://chat.example/hooks/lab/%2e%2e/s3cr3t",
        "https://chat.example.other.example/hooks/lab/s3cr3t",
        "https://chat.example@other.example/hooks/lab/s3cr3t",
        "https://other.example\\@chat.example/hooks/lab/s3cr3t",
        "https://chat.example/hooks/lab/s3cr3t\r\nHost: other.example",
        "https://chat.example:s3cr3t/hooks/lab",
        "chat.example/hooks/lab/s3cr3t",
        "https://chat.example/hooks/lab/" + "s3cr3t" * 400,
    ],
    ids=lambda address: address[:60],
)
def test_any_other_is_refused_without_its_secret(address):
    with pytest.raises(InputError) as refusal:
        check_allowed(address, RULES)
    assert "s3cr3t" not in str(refusal.value)
