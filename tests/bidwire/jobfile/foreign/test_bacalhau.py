import base64
import re

import pytest

from bidwire_shared.errors import InputError
from tests.places import DATA

THEIRS = DATA / "bacalhau"
FULL = """\
Name: render
Type: batch
Priority: 5
Constraints:
  - {Key: Architecture, Operator: "=", Values: [arm64]}
  - {Key: zone, Operator: in, Values: [eu, "us, east"]}
  - {Key: spot, Operator: "!"}
  - {Key: rack, Operator: gt, Values: ["3"]}
Tasks:
  - Name: main
    Engine:
      Type: docker
      Params:
        Image: renderer:2
        Entrypoint: [render]
        Parameters: [--frames, 010]
        EnvironmentVariables: [A=1=2]
        WorkingDirectory: /app
    Env: {B: NO}
    Resources: {CPU: 250m, Memory: 2gb, Disk: 1000, GPU: "1"}
    Timeouts: {ExecutionTimeout: 90, QueueTimeout: 600}
    Network: {Type: Bridge}
    InputSources:
      - {Target: /a, Source: {Type: s3, Params: {Bucket: b, Key: scenes/*}}}
      - {Target: /b, Source: {Type: s3, Params: {Bucket: b, Key: sky/day.png}}}
      - {Target: /c, Source: {Type: urlDownload, Params: {URL: "https://host/x.csv?v=1"}}}
      - {Target: /, Source: {Type: urlDownload, Params: {URL: "https://host/x.csv"}}}
      - {Target: /e, Source: {Type: localDirectory, Params: {SourcePath: /data, ReadWrite: false}}}
      - {Target: /f, Source: {Type: inline, Params: {URL: "data:text/plain;base64,aGk="}}}
    ResultPaths: [{Name: frames.v2, Path: /frames.v2}]
    Publisher: {Type: local}
"""
PARTITION = {
    "BACALHAU_PARTITION_INDEX": "${BIDWIRE_TASK_INDEX}",
    "BACALHAU_PARTITION_COUNT": "${BIDWIRE_TASK_COUNT}",
}


def job(task=(), params=(), **fields):
    engine = {"Type": "docker", "Params": {"Image": "a"} | dict(params)}
    return {"Tasks": [{"Engine": engine} | dict(task)]} | fields


def source(kind, **params):
    return {"InputSources": [{"Target": "/in", "Source": {"Type": kind, "Params": params}}]}


def test_a_job_with_every_field_that_we_keep_is_read_without_a_warning(read):
    assert read(FULL) == (
        {
            "name": "render",
            "command": ["--frames", "010"],
            "engine": "container",
            "image": "renderer:2",
            "entrypoint": ["render"],
            "resources": {"cpu": 0.25, "memory": "2GB", "disk": "1KB", "gpu": 1},
            "select": 'arch=arm64, zone in (eu, "us, east"), !spot, rack>3',
            "env": {"A": "1=2", "B": "NO"} | PARTITION,
            "workdir": "/app",
            "inputs": [
                {"source": "s3://b/scenes/", "target": "/a"},
                {"source": "s3://b/sky/day.png", "target": "/b/day.png"},
                {"source": "https://host/x.csv?v=1", "target": "/c/x.csv"},
                {"source": "https://host/x.csv", "target": "/x.csv"},
                {"data": "hi", "target": "/f"},
            ],
            "outputs": ["/frames.v2/"],
            "mounts": ["/data:/e:ro"],
            "timeout": "1m30s",
            "queue_timeout": "10m",
            "priority": 5,
        },
        "",
    )


@pytest.mark.parametrize("kind", ["service", "ops", "daemon"])
def test_job_types_keep_their_names(read, kind):
    assert read(job(type=kind, count=1), "job.json")[0]["type"] == kind


def test_a_checksum_of_s3_is_kept(read):
    task = source("s3", Bucket="b", Key="k", ChecksumSHA256=base64.b64encode(b"\xab" * 32).decode())
    assert read(job(task))[0]["inputs"][0]["sha256"] == "ab" * 32


def test_a_module_is_an_inputs_target_or_an_input_of_its_own(read):
    fetched = {"Source": {"Type": "urlDownload", "Params": {"URL": "https://host/m.wasm"}}}
    for entry, inputs in ((fetched, []), ("module", [fetched | {"Target": "module"}])):
        params = {"EntryModule": entry, "Entrypoint": "_start", "Parameters": ["a"]}
        assert read(job({"Engine": {"Type": "wasm", "Params": params}, "InputSources": inputs}))[0] == {
            "command": ["a"],
            "engine": "wasm",
            "module": "module/m.wasm",
            "env": PARTITION,
            "inputs": [{"source": "https://host/m.wasm", "target": "module/m.wasm"}],
        }


@pytest.mark.parametrize(
    ("document", "kept", "warning"),
    [
        (job(Labels={"a": "b"}, Namespace="team"), {}, "without them: Labels, Namespace"),
        (job(Count=3), {"count": 3}, "may share a node"),
        (job({"Network": {"Type": "None"}}), {}, "not cut off"),
        (job({"Network": {"Type": "HTTP", "Domains": ["a.org"]}}), {}, "not filtered"),
        (job({"Publisher": {"Type": "ipfs"}}), {}, "not made public"),
        (job({"Publisher": {"Type": "local", "Params": {"TargetPath": "/a"}}}), {}, "TargetPath"),
        (job(source("local", SourcePath="/a", readWrite=True)), {"mounts": ["/a:/in"]}, ""),
        (
            job({"Resources": {"Memory": "250m", "Disk": "1.5 Gi"}}),
            {"resources": {"memory": "250MB", "disk": "1536MiB"}},
            "",
        ),
        (job({"Env": {"CUDA_VISIBLE_DEVICES": "2,3"}}), {"resources": {"gpu": 2}}, "so it takes 2"),
        (
            job({"Constraints": [{"Key": "GPU-0", "Operator": "=", "Values": ["Tesla-T4"]}]}),
            {"resources": {"gpu": 1, "gpu_model": ["T4"]}},
            "so it takes 1",
        ),
        (
            job(
                {
                    "InputSources": [
                        source("urlDownload", URL="https://h/x.csv")["InputSources"][0] | {"Target": "/y.csv"}
                    ]
                }
            ),
            {"inputs": [{"source": "https://h/x.csv", "target": "/y.csv/x.csv"}]},
            "the target is a folder",
        ),
        (job({"Network": {"Type": "Full"}}), {}, "Tasks[0].Network.Type: "),
        (job({"Timeouts": {"TotalTimeout": 60}}), {"timeout": "1m", "queue_timeout": "1m"}, "TotalTimeout"),
        (job({"ResultPaths": [{"Name": "a", "Path": "/b"}]}), {"outputs": ["/b/"]}, "named by their path"),
        (
            job({"Publisher": {"Type": "s3", "Params": {"Bucket": "b", "Key": "runs/x-{jobID}.tar.gz"}}}),
            {"publish": "s3://b/runs"},
            "plain files below 'runs'",
        ),
    ],
)
def test_a_harmless_difference_is_named(read, document, kept, warning):
    found, said = read(document)
    assert found == {"engine": "container", "image": "a", "env": PARTITION} | kept
    assert warning in said


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"Tasks": []}, "this has 0"),
        ({"Tasks": job()["Tasks"] * 2}, "this has 2"),
        (job(Count=0), "runs nothing for a Count of 0"),
        (job(Resources={"GPU": 1}), "does not know the key 'Resources'"),
        (job(params={"Parameters": ["{{ .who }}"]}), "template variable who.*--env who="),
        (job(params={"Parameters": ["{{if .a}}"]}), "reads variables only"),
        (job(Cuont=2), r"line \d+, column \d+ \(Cuont\).*did you mean 'Count'"),
        (job(Name="a", name="b"), "duplicate key 'name'"),
        (job(params={"Image": ""}), r"Params\.Image\): this is missing"),
        (job({"Engine": {"Type": "noop"}}), "no engine 'noop'"),
        (job({"Env": {"A": "env:SECRET"}}), r"Env\.A.*--env"),
        (job(source("ipfs", CID="Qm")), r"Source\.Type.*cannot honour"),
        (job(source("s3", Bucket="b", Key="a*")), "whole folder"),
        (job(source("s3", Bucket="b", Endpoint="https://host")), "AWS_ENDPOINT_URL"),
        (job(source("local", SourcePath="a:b")), "full path with no colon"),
        (job(Constraints=[{"Key": "a, b", "Operator": "exists"}]), "cannot name a label"),
        (job(Constraints=[{"Key": "a", "Operator": "in"}]), "has 0 values"),
    ],
)
def test_what_would_change_the_job_is_refused_by_name(read, document, message):
    with pytest.raises(InputError, match=rf"job\.yaml.*{message}"):
        read(document)


@pytest.mark.parametrize("count", [0, 2])
def test_a_job_on_every_node_has_no_count_and_one_partition(read, count):
    found = read(job(Type="ops", Count=count))[0]
    assert "count" not in found
    assert found["env"] == {"BACALHAU_PARTITION_INDEX": "0", "BACALHAU_PARTITION_COUNT": "1"}


def test_a_nodes_variable_comes_from_the_caller(read, monkeypatch):
    monkeypatch.setenv("THEIRS", "a$b")
    found, said = read(job({"Env": {"K": "env:K", "L": "env:THEIRS", "M": "$K"}}), env={"K": "v"})
    assert found["env"] == {"K": "v", "L": r"a\$b", "M": r"\$K"} | PARTITION
    assert "L is your own $THEIRS" in said


TEMPLATE = """\
# Run with {{.unused}}
Count: {{ or (index . "n") "2" }}
Tasks:
  - Engine:
      Type: docker
      Params: {Image: a, Parameters: [{{.who}}, "hi {{ .who }}", '{{"{{"}}.Id}}']}
"""


def test_a_template_variable_comes_from_env_and_stays_text(read):
    who = 'a", b: [c]\n#'
    found = read(TEMPLATE, env={"who": who})[0]
    assert (found["count"], found["command"]) == (2, [who, f"hi {who}", "{{.Id}}"])


def test_braces_that_never_close_stay_as_typed(read):
    word = "{{" + '"a"' * 60
    assert read(f"Tasks:\n- Engine: {{Type: docker, Params: {{Image: a, Parameters: ['{word}']}} }}")[0][
        "command"
    ] == [word]


OLDER = """\
Job:
  APIVersion: V1beta1
  Spec:
    Deal: {Concurrency: 4}
    Engine: Docker
    Docker: {Image: a, Entrypoint: [sh, run.sh], EnvironmentVariables: [A=1]}
    Resources: {GPU: "1", Memory: ""}
    Timeout: 1800
    inputs:
      - {StorageSource: LocalDirectory, SourcePath: /logs, path: /in}
      - {StorageSource: URLDownload, URL: "https://host/a", path: /web}
      - {StorageSource: S3, S3: {Bucket: b, Key: k/}, path: /s3}
    outputs: [{Name: outputs, StorageSource: IPFS, path: /outputs}]
"""


def test_the_older_form_is_read(read):
    assert read(OLDER)[0] == {
        "count": 4,
        "engine": "container",
        "image": "a",
        "entrypoint": ["sh", "run.sh"],
        "resources": {"gpu": 1},
        "env": {"A": "1"} | PARTITION,
        "inputs": [
            {"source": "https://host/a", "target": "/web/a"},
            {"source": "s3://b/k/", "target": "/s3"},
        ],
        "outputs": ["/outputs/"],
        "mounts": ["/logs:/in:ro"],
        "timeout": "30m",
    }


def test_all_refusals_come_at_once_in_the_order_of_their_lines(read):
    text = FULL.replace("Priority: 5", "Count: 0").replace("2gb", "lots").replace("Type: s3", "Type: ipfs")
    with pytest.raises(InputError, match="has 5 things to change") as caught:
        read(text.replace("renderer:2", "{{.image}}"))
    assert re.findall(r"line (\d+)", str(caught.value)) == ["3", "14", "20", "24", "25"]


@pytest.mark.skipif(not THEIRS.is_dir(), reason=f"Bacalhau's own files are not at {THEIRS}")
def test_bacalhaus_own_files_are_read(read):
    files = {path.name: path.read_text() for path in THEIRS.iterdir()}
    for name in ("empty.yaml", "custom-task-type.yaml"):
        with pytest.raises(InputError, match=name):
            read(files.pop(name), name)
    jobs = {name: read(text, name)[0] for name, text in files.items()}
    assert {job["command"][0] for job in jobs.values()} == {"-c"}
    assert (
        jobs["docker-output.yaml"]["outputs"] == jobs["docker-output.json"]["outputs"] == ["/output_custom/"]
    )
    assert jobs["19-basic-daemon-job-v1.yml"]["type"] == "daemon"
    assert jobs["docker-s3.yaml"]["inputs"][0]["target"] == "/input_custom"
