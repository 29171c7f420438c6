"""Bacalhau and Kubernetes files in real containers."""

from tests.podman import IMAGE, podman  # noqa: F401

KUBERNETES = """\
kind: ConfigMap
metadata: {name: code}
data: {main.sh: 'ls -A /scratch; echo "$1" > /scratch/a; cat /scratch/a'}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  backoffLimit: 0
  template:
    spec:
      volumes: [{name: code, configMap: {name: code}}, {name: scratch, emptyDir: {}}]
      containers:
        - image: %s
          command: [sh, /code/main.sh, token=$(TOKEN)]
          env: [{name: TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}]
          volumeMounts: [{name: code, mountPath: /code}, {name: scratch, mountPath: /scratch}]
"""
BACALHAU = """\
Count: 2
Tasks:
  - Engine:
      Type: docker
      Params:
        Image: %s
        Parameters: [sh, -c, "echo $BACALHAU_PARTITION_INDEX of $BACALHAU_PARTITION_COUNT"]
"""


def test_a_kubernetes_job_has_its_secret_its_files_and_an_empty_folder(cluster, podman):  # noqa: F811
    (cluster.work / "job.yaml").write_text(KUBERNETES % IMAGE)
    assert cluster.cli("run", "-f", "job.yaml", "--env", "TOKEN=a b", env=podman.env).stdout == "token=a b\n"


def test_each_task_of_a_bacalhau_job_knows_its_partition(cluster, podman):  # noqa: F811
    (cluster.work / "job.yaml").write_text(BACALHAU % IMAGE)
    printed = cluster.cli("run", "-f", "job.yaml", env=podman.env).stdout
    assert "0 of 2" in printed and "1 of 2" in printed
