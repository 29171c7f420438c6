"""Translates a Kubernetes pod: its one container, what it needs and where it may run."""

from typing import Any

from msgspec.structs import replace

from bidwire.jobfile.fields import RESOURCES, write_fields
from bidwire.jobfile.foreign.environment import Environment
from bidwire.jobfile.foreign.given import Given
from bidwire.jobfile.foreign.objects import Objects
from bidwire.jobfile.foreign.plain_fields import plain_fields
from bidwire.jobfile.foreign.pod_nodes import conditions_of, placement_of, selector_for
from bidwire.jobfile.foreign.pod_resources import PodResources
from bidwire.jobfile.foreign.pod_variables import PodVariables
from bidwire.jobfile.foreign.pod_volumes import PodVolumes
from bidwire.jobfile.foreign.unsupported import Unsupported, only, seconds, words
from bidwire.manifests.field import Field
from bidwire_shared.wire import MAX_SECONDS

_DEFAULT_GRACE_S = 30
_DEFAULTS = "a container runs with its runtime's defaults, so remove this to accept them"
# Trainers add these for speed or for profilers, and run without them.
_OPTIONAL_CAPABILITIES = {"IPC_LOCK", "SYS_NICE", "SYS_PTRACE", "SYS_RESOURCE", "NET_BIND_SERVICE"}


def translate_pod(
    owners: list[Field],
    pod: Field,
    name: str,
    is_indexed: bool,
    objects: Objects,
    given: Given,
    unsupported: Unsupported,
) -> dict[str, Any]:
    """`owners` has the metadata of what owns the pod. The caller reads `restartPolicy`."""
    spec, container = _sifted(pod["spec"], unsupported)
    env = Environment(given, unsupported)
    variables = PodVariables(pod, name, is_indexed, objects, env, unsupported)
    resources = PodResources(pod, unsupported)
    volumes = PodVolumes(objects, variables, given, unsupported)
    variables.read(container)
    document: dict[str, Any] = {"env": env.document(), "select": []}
    document |= plain_fields(
        given,
        unsupported,
        image=container["image"],
        workdir=container["workingDir"],
        priority=spec["priority"],
    )
    with unsupported.part():
        document |= variables.command(container)
    with unsupported.part():
        document |= volumes.read(spec["volumes"], container["volumeMounts"])
    with unsupported.part():
        document["placement"] = placement_of(spec, unsupported)
        for condition in conditions_of(spec, unsupported):
            with unsupported.part():
                if not resources.takes(condition):
                    document["select"].append(selector_for(condition, unsupported))
    with unsupported.part():
        for metadata in *owners, pod["metadata"]:
            resources.read_notes(metadata["annotations"])
            resources.read_notes(metadata["labels"], are_labels=True)
        for holder in spec, container:
            resources.read_resources(holder["resources"])
        resources.read_claims(spec["resourceClaims"], objects)
        resources.hints += [*env.listed_gpus(), *((v, len(volumes.gpu_devices)) for v in volumes.gpu_devices)]
        if spec["runtimeClassName"].text().startswith("nvidia"):
            resources.hints.append((spec["runtimeClassName"], 1))
        need = replace(resources.need(given.has_gpu), volumes=tuple(volumes.requests))
        document["resources"] = write_fields(need, RESOURCES)
    with unsupported.part():
        document |= {
            "timeout": seconds(spec["activeDeadlineSeconds"]),
            "kill_grace": f"{spec['terminationGracePeriodSeconds'].count(MAX_SECONDS, _DEFAULT_GRACE_S)}s",
        }
        document |= plain_fields(given, unsupported, stop_signal=container["lifecycle"]["stopSignal"])
    return document


def _sifted(spec: Field, unsupported: Unsupported) -> tuple[Field, Field]:
    """The pod's spec and its container, with all that is not translated refused or named."""
    unsupported.sift(
        spec,
        "containers restartPolicy nodeName nodeSelector affinity topologySpreadConstraints volumes priority"
        " runtimeClassName terminationGracePeriodSeconds activeDeadlineSeconds securityContext hostNetwork"
        " resources resourceClaims overhead",
        "tolerations imagePullSecrets serviceAccount serviceAccountName automountServiceAccountToken os"
        " priorityClassName preemptionPolicy schedulerName dnsPolicy enableServiceLinks hostname subdomain"
        " setHostnameAsFQDN hostIPC hostUsers shareProcessNamespace dnsConfig readinessGates schedulingGates",
        {
            "initContainers": "make each a job of its own, and run this one --after it",
            "hostPID": "a container sees only its own processes",
            "hostAliases": "write the addresses in place of the names",
        },
    )
    container = unsupported.sift(
        only(spec["containers"], "container", unsupported),
        "name image command args env envFrom workingDir resources volumeMounts ports"
        " securityContext lifecycle",
        "imagePullPolicy livenessProbe readinessProbe startupProbe resizePolicy stdin stdinOnce tty"
        " terminationMessagePath terminationMessagePolicy",
        {"volumeDevices": "mount a folder of the node as a hostPath"},
    )
    with unsupported.part():
        runtime = spec["runtimeClassName"].text()
        if runtime not in ("", "runc", "crun") and not runtime.startswith("nvidia"):
            unsupported.refuse(spec["runtimeClassName"], _DEFAULTS)
        unsupported.change_if_set(spec["hostNetwork"], "the container has its runtime's default network")
        unsupported.change_if_set(container["ports"], "a container's ports are not published on its node")
        unsupported.sift(
            container["lifecycle"], "stopSignal", "preStop", {"postStart": "put its steps into the command"}
        )
    unsupported.each(
        (spec["securityContext"], container["securityContext"]),
        lambda item: _sift_security(item, unsupported),
    )
    return spec, container


def _sift_security(context: Field, unsupported: Unsupported) -> None:
    """What takes rights away is named. What needs more of them is refused."""
    unsupported.sift(
        context,
        "capabilities runAsUser",
        "runAsGroup runAsNonRoot fsGroup fsGroupChangePolicy supplementalGroups supplementalGroupsPolicy"
        " allowPrivilegeEscalation readOnlyRootFilesystem seccompProfile seLinuxOptions"
        " appArmorProfile procMount",
        dict.fromkeys(("privileged", "sysctls", "windowsOptions"), _DEFAULTS),
    )
    unsupported.change_if_set(context["runAsUser"], "the node or the image chooses the container's user")
    added = unsupported.sift(context["capabilities"], "add", "drop")["add"]
    if {word.upper().removeprefix("CAP_") for word in words(added)} - _OPTIONAL_CAPABILITIES:
        unsupported.refuse(added, _DEFAULTS)
    elif not added.is_empty():
        unsupported.leave_out(added.name)
