import json
import re
import subprocess

import pytest
import yaml

from bidwire.jobfile import make_job
from bidwire_shared.errors import InputError
from bidwire_shared.model.sweep import fill

FULL = """\
apiVersion: batch/v1
kind: Job
metadata: {name: train, creationTimestamp: null}
spec:
  completions: 4
  parallelism: 2
  backoffLimitPerIndex: 1
  suspend: false
  template:
    spec:
      restartPolicy: Never
      activeDeadlineSeconds: 3600
      terminationGracePeriodSeconds: 0
      nodeSelector: {kubernetes.io/arch: amd64, nvidia.com/gpu.product: Tesla-T4}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: zone, operator: NotIn, values: [eu, us]}]
          preferredDuringSchedulingIgnoredDuringExecution:
            - preference: {matchExpressions: [{key: ssd, operator: Exists}]}
      volumes: [{name: data, hostPath: {path: /srv/data}}]
      containers:
        - name: main
          image: trainer:1.10
          command: [python, train.py]
          args: [$(OUT), $$(OUT), $(date), 1.10]
          workingDir: /app
          env: [{name: RUN, value: "7"}, {name: OUT, value: /runs/$(RUN)}, {name: EMPTY}]
          resources:
            requests: &amounts {cpu: 1500m, memory: 1e9}
            limits: {<<: *amounts, ephemeral-storage: 1Gi, nvidia.com/gpu: 2}
          volumeMounts: [{name: data, mountPath: /data, subPath: set, readOnly: true}]
"""
PLAIN = {"name": "a", "engine": "container", "image": "i", "kill_grace": "30s"}


def manifest(kind, spec=(), pod=(), **container):
    pod = {"containers": [{"name": "c", "image": "i"} | container]} | dict(pod)
    spec = pod if kind == "Pod" else {"template": {"spec": pod}} | dict(spec)
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}


def pod(pod=(), **container):
    return manifest("Pod", pod={"restartPolicy": "Never"} | dict(pod), **container)


def test_a_job_with_every_field_that_we_keep_is_read_without_a_warning(read):
    assert read(FULL) == (
        {
            "name": "train",
            "command": ["/runs/7", "$(OUT)", "$(date)", "1.10"],
            "count": 4,
            "max_running": 2,
            "engine": "container",
            "image": "trainer:1.10",
            "entrypoint": ["python", "train.py"],
            "resources": {"cpu": 1.5, "memory": "1GB", "disk": "1GiB", "gpu": 2, "gpu_model": ["Tesla-T4"]},
            "select": "arch=amd64, zone notin (eu, us), favour_ssd",
            "env": {"RUN": "7", "OUT": "/runs/7", "EMPTY": ""},
            "workdir": "/app",
            "mounts": ["/srv/data/set:/data:ro"],
            "timeout": "1h",
            "kill_grace": "0s",
            "retries": 1,
        },
        "",
    )


@pytest.mark.parametrize(
    ("document", "kept", "warning"),
    [
        (pod({"securityContext": {}, "hostNetwork": False}), {}, ""),
        (pod({"nodeName": "n1"}), {"select": "name=n1"}, ""),
        (manifest("Pod"), {"type": "service"}, "write Never to run it once"),
        (pod({"restartPolicy": "OnFailure"}), {"retries": 1000}, "at most 1,000 times"),
        (manifest("Job"), {"retries": 6}, ""),
        (manifest("Job", {"parallelism": 3, "backoffLimit": 0}), {"count": 3}, "spec.backoffLimit: each"),
        (manifest("Job", {"completions": 2}), {"count": 2, "max_running": 1, "retries": 6}, "6 retries"),
        (
            manifest("Job", {"activeDeadlineSeconds": 9}, {"activeDeadlineSeconds": 10}),
            {"retries": 6, "timeout": "9s"},
            "each attempt, not the whole job",
        ),
        (manifest("Deployment", {"replicas": 3}), {"type": "service", "count": 3}, ""),
        (manifest("DaemonSet", {"selector": {"a": "b"}}), {"type": "daemon"}, "them: spec.selector"),
        (manifest("ReplicaSet"), {"type": "service"}, ""),
        (pod({"hostNetwork": True, "hostIPC": True}), {}, "default network"),
        (pod(securityContext={"runAsUser": 1000}), {}, "chooses the container's user"),
        (pod({"topologySpreadConstraints": [{}]}), {"placement": "spread"}, "may still share"),
        (pod(lifecycle={"stopSignal": "SIGUSR1"}), {"stop_signal": "USR1"}, ""),
        (pod(ports=[{"containerPort": 80}]), {}, "not published"),
        (pod({"tolerations": [{}]}, tty=True), {}, "spec.tolerations, spec.containers[0].tty"),
        (
            pod(resources={"requests": {"memory": "1Gi"}}),
            {"resources": {"memory": "1GiB"}},
            "also the task's",
        ),
        (
            pod(resources={"requests": {"cpu": 1}, "limits": {"cpu": 4}}),
            {"resources": {"cpu": 4}},
            "requests.cpu: the task reserves its limit",
        ),
    ],
)
def test_each_kind_keeps_its_meaning_and_a_harmless_difference_is_named(read, document, kept, warning):
    found, said = read(document, "job.json")
    assert found == PLAIN | kept
    assert warning in said if warning else not said


def test_each_task_of_an_indexed_job_gets_its_index(read):
    spec = {"completions": 3, "completionMode": "Indexed"}
    job = make_job(**read(manifest("Job", spec, args=["part-$(JOB_COMPLETION_INDEX)"]))[0])
    last = fill(job, 2, job.values_of(2))
    assert (job.count, last.command, last.env) == (3, ("part-2",), {"JOB_COMPLETION_INDEX": "2"})


@pytest.mark.parametrize("escaped", [True, False])
def test_text_in_json_stays_as_it_is(read, escaped):
    words = ["é😀", "a\x85b\u2028\x7f", "\\ud83d\\ude00", "\\😀"]
    assert read(json.dumps(pod(args=words), ensure_ascii=escaped), "job.json")[0]["command"] == words


def test_other_objects_in_the_file_are_named(read):
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}}
    for content in (yaml.safe_dump_all([service, pod()]), {"kind": "List", "items": [service, pod()]}):
        found, said = read(content)
        assert found == PLAIN
        assert said.endswith("the Service 'web'")


LAUGHS = [{"name": "A", "value": "x"}, *[{"name": "A", "value": "$(A)" * 9}] * 12]
MOUNT = {"volumeMounts": [{"name": "v", "mountPath": "/v"}]}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (manifest("StatefulSet"), "write the StatefulSet as a Job"),
        (manifest("Jbo"), "there is no Job, CronJob.* but 'Jbo'"),
        (f"{json.dumps(pod())}\n---\n{json.dumps(pod())}", "line 3.*a second job"),
        (manifest("Deployment", {"replicas": 0}), r"spec\.replicas.*at least one"),
        (manifest("Job", {"suspend": True}), r"spec\.suspend.*cannot honour"),
        (manifest("Job", pod={"restartPolicy": "Always"}), "policy is Never or OnFailure"),
        (manifest("Deployment", pod={"restartPolicy": "Never"}), "policy is Always"),
        (pod(resources={"limits": {"amd.com/gpu": 1}}), "amd.com/gpu.*NVIDIA's GPUs only"),
        (manifest("DaemonSet", {"replicas": 2}), "does not know the key 'replicas'"),
        (pod({"containers": [{"image": "a"}] * 2}), "one container, and this has 2"),
        (pod({"initContainers": [{"image": "a"}]}), "initContainers.*--after"),
        (pod({"runtimeClassName": "gvisor"}), "runtimeClassName"),
        (pod({"volumes": [{"name": "v", "persistentVolumeClaim": {}}]}, **MOUNT), "--mount PATH:/v"),
        (pod({"volumes": [{"name": "v", "configMap": {"name": "m"}}]}, **MOUNT), "add the ConfigMap 'm'"),
        (pod(securityContext={"privileged": True}), "privileged"),
        (pod(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}), "capabilities.add"),
        (pod(envFrom=[{"secretRef": {"name": "s"}}]), "give its variables with --env"),
        (pod(env=[{"name": "a.b"}]), "line.*cannot name an environment variable"),
        (pod(image="$IMAGE"), "line.*cannot name an image"),
        (pod(workingDir="app"), "line.*is relative"),
        ({"apiVersion": "v1", "spec": {"containers": []}}, "needs a kind"),
        (pod(**MOUNT), "there is no volume 'v'"),
        (pod(comand=["a"]), "did you mean 'command'"),
        (pod(command="a b"), r"command\): expected a list"),
        (pod(env=[{"name": "A", "valueFrom": {"secretKeyRef": {}}}]), r"env\[0\].*--env A=VALUE"),
        (pod(env=LAUGHS), "limit of 256KiB"),
        (pod(resources={"limits": {"hugepages-2Mi": "1Gi"}}), "hugepages-2Mi"),
        (pod(resources={"limits": {"memory": "512m"}}), "write megabytes as M or Mi"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_would_change_the_job_is_refused_by_name(read, document, message):
    with pytest.raises(InputError, match=rf"job\.yaml.*{message}"):
        read(document)


POD = "kind: Pod\nmetadata: %s\nspec: {restartPolicy: Never, containers: [{image: x, workingDir: %s}]}"


@pytest.mark.parametrize("null", ["~", "null", "Null", "NULL"])
def test_each_spelling_of_null_is_nothing(read, null):
    assert "workdir" not in read(POD % ("{}", null))[0]


def test_too_many_merges_are_refused(read):
    with pytest.raises(InputError, match="merges more maps than the limit of 32"):
        read(POD % ("{<<: [" + "{}, " * 33 + "]}", "/"))


def test_a_job_that_waits_for_kueue_runs(read):
    job = manifest("Job", {"suspend": True})
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "lab"}
    assert read(job)[0] == PLAIN | {"retries": 6}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("$(A)$(A)-$A-${A}", "11-$A-${A}"),
        ("$$(A) $$$(A) $$$$", "$(A) $1 $$"),
        ("$(echo $(A))", "$(echo $(A))"),
        ("$(echo $$) $$", "$(echo $$) $"),
        ("$(A) $(A $$", "1 $(A $"),
        ("$() $", "$() $"),
        ("$(EARLY)", "$(A)"),
        ("$(ESCAPED)", "$(A)"),
    ],
)
def test_references_follow_the_rule_of_kubernetes(read, typed, meant):
    env = {"EARLY": "$(A)", "A": "1", "ESCAPED": "$$(A)"}
    document = pod(args=[typed], env=[{"name": name, "value": value} for name, value in env.items()])
    assert read(document)[0]["command"] == [meant]


def from_(name, **source):
    return {"name": name, "valueFrom": source}


def test_a_secret_comes_from_the_caller_and_stays_out_of_the_command(read):
    env = [
        from_("TOKEN", secretKeyRef={"name": "hub", "key": "token"}),
        from_("MAYBE", secretKeyRef={"name": "hub", "key": "other", "optional": True}),
        {"name": "URL", "value": "https://$(TOKEN)@host"},
    ]
    document = pod(command=["printf", "%s|"], args=["-t=$(TOKEN)x", "$(URL)", "it's $HOME", ""], env=env)
    job = make_job(**read(document, env={"TOKEN": "s3 'cret"})[0])
    assert job.env == {"TOKEN": "s3 'cret", "URL": "https://s3 'cret@host"}
    assert "'cret" not in str(job.without_secrets())
    printed = subprocess.check_output([*job.entrypoint, *job.command], env=job.env, text=True)
    assert printed == "-t=s3 'cretx|https://s3 'cret@host|it's $HOME||"


def test_a_pod_learns_of_itself(read):
    env = [
        from_("NODE", fieldRef={"fieldPath": "spec.nodeName"}),
        from_("POD", fieldRef={"fieldPath": "metadata.name"}),
        from_("MB", resourceFieldRef={"resource": "limits.memory", "divisor": "1Mi"}),
        {"name": "LOG", "value": "$x/$(NODE)"},
    ]
    found = read(pod(env=env, resources={"limits": {"memory": "1Gi"}}))[0]["env"]
    assert found == {"NODE": "${BIDWIRE_NODE}", "POD": "a", "MB": "1024", "LOG": r"\$x/${BIDWIRE_NODE}"}


def test_volumes_and_the_files_own_maps_and_secrets_reach_the_container(read):
    volumes = {
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
        "/scratch": {"emptyDir": {}},
        "/data": {"hostPath": {"path": "/srv"}},
        "/conf": {"configMap": {"name": "m"}},
    }
    document = pod(
        {"volumes": [{"name": path} | volume for path, volume in volumes.items()]},
        volumeMounts=[{"name": path, "mountPath": path} for path in volumes],
        envFrom=[{"secretRef": {"name": "s"}, "prefix": "S_"}],
        env=[from_("LR", configMapKeyRef={"name": "m", "key": "lr"})],
    )
    settings = {"kind": "ConfigMap", "metadata": {"name": "m"}, "data": {"lr": "0.10"}}
    secret = {"kind": "Secret", "metadata": {"name": "s"}, "data": {"KEY": "aGk="}}
    assert read(yaml.safe_dump_all([settings, secret, document])) == (
        PLAIN
        | {
            "env": {"S_KEY": "hi", "LR": "0.10"},
            "inputs": [{"data": "0.10", "target": "/conf/lr"}, {"data": "", "target": "/scratch/"}],
            "mounts": ["/srv:/data"],
        },
        "",
    )


def test_a_mount_from_the_caller_stands_in_for_a_claim(read):
    document = pod({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}, **MOUNT)
    assert read(document, mounts=["/srv:/v"])[0]["mounts"] == ["/srv:/v"]


def test_all_refusals_come_at_once_in_the_order_of_their_lines(read):
    text = FULL.replace("suspend: false", "suspend: true").replace("hostPath", "nfs")
    with pytest.raises(InputError, match="has 4 things to change") as caught:
        read(text.replace("workingDir", "workDir").replace("nvidia.com/gpu: 2", "amd.com/gpu: 2"))
    assert re.findall(r"line (\d+)", str(caught.value)) == ["8", "22", "28", "32"]


def test_a_flood_of_refusals_is_cut_short(read):
    with pytest.raises(InputError, match="more than 50 things"):
        read(pod(**{f"key{number}": 1 for number in range(5000)}))


def test_the_completion_index_can_be_a_file(read):
    index = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
    volume = {"name": "v", "downwardAPI": {"items": [{"path": "n", "fieldRef": index}]}}
    spec = {"completions": 3, "completionMode": "Indexed"}
    job = make_job(**read(manifest("Job", spec, {"volumes": [volume]}, **MOUNT))[0])
    assert [(item.target, item.data) for item in fill(job, 2, job.values_of(2)).inputs] == [("/v/n", b"2")]
