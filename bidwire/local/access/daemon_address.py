"""How a node and a requester find their cluster, and the credentials for their part in it."""

from bidwire.home.discovery import given_credentials, joined_nodes, named_url, no_cluster, settle, token_path
from bidwire.home.folder import up_folder
from bidwire.local.access.access_list import AccessList
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.transport.address import Address


def requester_address(
    url: str | None, credentials: str | None, prefix: str | None
) -> tuple[Address, LocalIssuer | None]:
    """Only the requester of this home's `up` has an issuer."""
    given = given_credentials(credentials)
    address = settle(url, given, prefix)
    if address is None:
        raise no_cluster()
    issuer = LocalIssuer(up_folder())
    if given is None and issuer.is_at(address.url):
        access = _same_prefix(issuer.access_list(), address)
        return issuer.daemon_address(access, access.builtin.requester), issuer
    if (role := address.credentials.role) in ("node", "client"):
        raise InputError(
            f"the credentials for {address} are a {role}'s: a requester runs on the machine that ran"
            " `bidwire up`, or with a NATS server of your own"
        )
    return address, None


def node_cluster(url: str | None, given: Address | None, prefix: str | None, name: str | None) -> Address:
    """The cluster, perhaps still without a node's credentials. `name` is the one asked for, if any."""
    address = settle(url, given, prefix)
    if given is None and not (address and LocalIssuer(up_folder()).is_at(address.url)):
        wanted = named_url(url)
        joined = [token for token in joined_nodes() if not wanted or token.address().is_at(wanted)]
        fitting = [token for token in joined if name in (None, token.name)] or joined[:1]
        if len(fitting) > 1:
            names = ", ".join(repr(token.name) for token in fitting)
            raise InputError(f"this machine has joined as the nodes {names}: choose one with --name")
        if fitting:
            address = settle(url, fitting[0].address(str(token_path(fitting[0]))), prefix)
    if address is None:
        raise ClusterError(
            "no cluster is known: give --join a token that `bidwire invite node NAME` prints on the head,"
            " or make this machine the head with `bidwire up`",
            "no_cluster",
        )
    return address


def node_address(address: Address, name: str, may_admit: bool) -> Address:
    """On the machine that ran `up`, a node is given credentials of its own."""
    issuer = LocalIssuer(up_folder())
    if may_admit and issuer.is_at(address.url):
        _same_prefix(issuer.access_list(), address)
        access, member = issuer.add_member("node", name)
        return issuer.daemon_address(access, member.credentials)
    advice = "use `bidwire node --join TOKEN`, with a token from `bidwire invite node NAME`"
    if address.credentials.role == "client":
        raise ClusterError(f"the credentials for {address} are a client's: {advice}", "forbidden")
    if address.credentials.role == "node" and address.name not in (None, name):
        raise InputError(
            f"the credentials for {address} are for the node {address.name!r}, not {name!r}:"
            f" leave out --name, or {advice}"
        )
    return address


def _same_prefix(access: AccessList, address: Address) -> AccessList:
    if address.prefix != access.prefix:
        raise InputError(
            f"the cluster at {address} has the prefix {access.prefix!r}, not {address.prefix!r}:"
            " leave out --prefix and BIDWIRE_PREFIX"
        )
    return access
