"""Launches EC2 instances, on demand or spot. Tags say whose they are, and user data starts the agent."""

import re
import shlex
import threading
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from bidwire_requester.autoscale.providers import Order
from bidwire_requester.config.settings import Autoscale
from bidwire_requester.config.table import BadKey, Reader, boolean, text, text_table, texts
from bidwire_requester.provider_calls import Phase, Sighting
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client
    from mypy_boto3_ec2.type_defs import InstanceTypeDef

MAX_USER_DATA_BYTES = 16 * 1024
PAGE_SIZE = 500
_MAX_SETUP_BYTES = 8 * 1024
_MAX_TAGS = 50 - 4
_ATTEMPTS = 6
# What EC2 calls pending is booting, and not a request that waits: without capacity a launch fails at once.
_PHASES: dict[str, Phase] = {
    "pending": "running",
    "running": "running",
    "stopping": "stopped",
    "stopped": "stopped",
    "shutting-down": "terminated",
    "terminated": "terminated",
}
_STOP_TIME = re.compile(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) (?:GMT|UTC)\)")
# The secrets are in a file that only root reads, and shell builtins keep them out of the process list.
_USER_DATA = """\
#!/bin/sh
set -e
/bin/sh -ec {setup}
mkdir -p /etc/bidwire
(umask 077; printf %s {start} > /etc/bidwire/start-node)
printf %s {unit} > /etc/systemd/system/bidwire-node.service
systemctl enable --now bidwire-node.service
"""
_UNIT = """\
[Unit]
Description=Bidwire node

[Service]
ExecStart=/bin/sh /etc/bidwire/start-node
Restart=always
RestartSec=5
KillMode=process
Delegate=yes

[Install]
WantedBy=multi-user.target
"""


def _tags(value: object) -> dict[str, str]:
    tags = text_table(value)
    if len(tags) > _MAX_TAGS:
        raise InputError(f"that is more than the limit of {_MAX_TAGS} tags")
    for key, its_value in tags.items():
        if key.lower().startswith(("aws:", "bidwire:")):
            raise InputError(f"{quoted(key)} has a reserved prefix: choose another key")
        if not 0 < len(key) <= 128 or len(its_value) > 256:
            raise InputError(f"{quoted(key)}: a tag's key has 1 to 128 characters, and its value up to 256")
    return tags


def _setup(value: object) -> str:
    if len(text(value).encode()) > _MAX_SETUP_BYTES:
        raise InputError(f"it is above the limit of {_MAX_SETUP_BYTES} bytes: have it download the rest")
    return text(value)


def _endpoint(value: object) -> str:
    if not text(value).startswith(("https://", "http://")):
        raise InputError("write an address that starts with https://")
    return text(value)


class Ec2:
    KEYS: ClassVar[dict[str, Reader]] = {
        "region": text,
        "image": text,
        "instance_type": text,
        "launch_template": text,
        "spot": boolean,
        "subnet": text,
        "security_groups": texts,
        "instance_profile": text,
        "key_name": text,
        "tags": _tags,
        "setup": _setup,
        "program": text,
        "endpoint_url": _endpoint,
    }
    # AWS advises allowing up to five minutes for a change to show in every answer.
    DEFAULTS: ClassVar[dict[str, Any]] = {"listing_lag": 300.0, "program": "bidwire", "setup": ""}
    IS_HERE: ClassVar[bool] = False

    def __init__(self, cluster: str, pool: str, settings: Autoscale) -> None:
        self._options = settings.options
        self._own_tags = {"bidwire:cluster": cluster, "bidwire:pool": pool}
        self._making = threading.Lock()
        self._made: EC2Client | None = None

    @staticmethod
    def check(settings: Autoscale) -> None:
        if not find_spec("boto3"):
            raise BadKey("provider", "ec2 needs boto3: pip install 'bidwire[aws]'")
        if "region" not in settings.options:
            raise BadKey("region", 'it is missing: write one, such as region = "eu-west-1"')
        for key in () if "launch_template" in settings.options else ("image", "instance_type"):
            if key not in settings.options:
                raise BadKey(key, "it is missing: give image and instance_type, or a launch_template")

    def _client(self) -> "EC2Client":
        with self._making:
            if self._made is None:
                import boto3
                from botocore.config import Config

                # This mode repeats a throttled request, and slows all of the client's requests meanwhile.
                config = Config(
                    retries={"mode": "adaptive", "total_max_attempts": _ATTEMPTS},
                    connect_timeout=10,
                    read_timeout=30,
                )
                self._made = boto3.Session().client(
                    "ec2",
                    self._options["region"],
                    endpoint_url=self._options.get("endpoint_url"),
                    config=config,
                )
            return self._made

    def instances(self) -> list[Sighting]:
        paginator = self._client().get_paginator("describe_instances")
        pages = paginator.paginate(
            Filters=[{"Name": "tag:bidwire:cluster", "Values": [self._own_tags["bidwire:cluster"]]}],
            PaginationConfig={"PageSize": PAGE_SIZE},
        )
        sightings = []
        for page in pages:
            checkpoint()
            for instance in (each for group in page["Reservations"] for each in group["Instances"]):
                tags = {tag["Key"]: tag["Value"] for tag in instance.get("Tags", ())}
                # Not by a filter, in which a * or a ? in the pool's name would match other pools.
                if self._own_tags.items() <= tags.items() and "bidwire:node" in tags:
                    sightings.append(_sighting(tags["bidwire:node"], instance))
        return sightings

    def launch(self, order: Order) -> Sighting:
        options = self._options
        tags = {"Name": order.node} | options.get("tags", {}) | self._own_tags | {"bidwire:node": order.node}
        listed_tags = [{"Key": key, "Value": value} for key, value in tags.items()]
        spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        request: dict[str, Any] = {
            "MinCount": 1,
            "MaxCount": 1,
            "ClientToken": order.token,
            # Tagged as it is made, so that no crash leaves an instance that no listing finds.
            "TagSpecifications": [
                {"ResourceType": kind, "Tags": listed_tags} for kind in ("instance", "volume")
            ],
            "UserData": user_data(order, options["program"], options["setup"]),
            "ImageId": options.get("image"),
            "InstanceType": options.get("instance_type"),
            "SubnetId": options.get("subnet"),
            "SecurityGroupIds": list(options.get("security_groups", ())),
            "KeyName": options.get("key_name"),
            "InstanceMarketOptions": options.get("spot") and {"MarketType": "spot", "SpotOptions": spot},
        }
        if template := options.get("launch_template"):
            key = "LaunchTemplateId" if template.startswith("lt-") else "LaunchTemplateName"
            request["LaunchTemplate"] = {key: template}
        if profile := options.get("instance_profile"):
            request["IamInstanceProfile"] = {"Arn" if profile.startswith("arn:") else "Name": profile}
        answer = self._client().run_instances(**{key: value for key, value in request.items() if value})
        return _sighting(order.node, answer["Instances"][0])

    def terminate(self, node: str, ids: tuple[str, ...]) -> None:
        from botocore.exceptions import ClientError

        for each in ids:
            try:
                self._client().terminate_instances(InstanceIds=[each])
            except ClientError as error:
                # Long gone, or too new to be known everywhere. Then a listing shows it, and this is repeated.
                if error.response["Error"]["Code"] != "InvalidInstanceID.NotFound":
                    raise


def user_data(order: Order, program: str, setup: str) -> str:
    variables = {"BIDWIRE_HOME": "/var/lib/bidwire"} | order.env
    start = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    start += f"exec {shlex.join([program, *order.arguments])}\n"
    script = _USER_DATA.format(setup=shlex.quote(setup), start=shlex.quote(start), unit=shlex.quote(_UNIT))
    if len(script.encode()) > MAX_USER_DATA_BYTES:
        raise ClusterError(f"the user data is above EC2's {MAX_USER_DATA_BYTES} bytes: shorten setup or env")
    return script


def _sighting(node: str, instance: "InstanceTypeDef") -> Sighting:
    stop_time = _STOP_TIME.search(instance.get("StateTransitionReason", ""))
    return Sighting(
        node,
        instance["InstanceId"],
        _PHASES[instance["State"]["Name"]],
        instance["LaunchTime"].timestamp(),
        datetime.fromisoformat(stop_time[1]).replace(tzinfo=UTC).timestamp() if stop_time else None,
        instance.get("StateReason", {}).get("Message", ""),
    )
