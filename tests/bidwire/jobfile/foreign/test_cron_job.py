from datetime import UTC, datetime

import pytest

from bidwire_shared.errors import InputError
from bidwire_shared.model.cron import next_firing

HELLO = """\
apiVersion: batch/v1
kind: CronJob
metadata:
  name: hello
spec:
  schedule: "* * * * *"
  jobTemplate:
    spec:
      template:
        spec:
          containers:
          - name: hello
            image: busybox:1.28
            command: [/bin/sh, -c, date]
          restartPolicy: OnFailure
"""
# A Thursday.
START = datetime(2026, 1, 1, 0, 30, tzinfo=UTC)


def cron_job(job=(), **spec):
    pod = {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]}
    template = {"spec": {"template": {"spec": pod}} | dict(job)}
    spec = {"schedule": "0 3 * * *", "concurrencyPolicy": "Forbid", "jobTemplate": template} | spec
    return {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "a"}, "spec": spec}


def test_a_cron_job_is_its_job_with_a_line_in_utc(read, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    job, said = read(HELLO)
    assert job == {
        "name": "hello",
        "engine": "container",
        "image": "busybox:1.28",
        "entrypoint": ["/bin/sh", "-c", "date"],
        "kill_grace": "30s",
        "retries": 6,
        "cron": "CRON_TZ=UTC * * * * *",
    }
    assert "concurrencyPolicy: jobs never overlap" in said


@pytest.mark.parametrize(
    ("spec", "firings"),
    [
        ({"schedule": "0 3 * * 1"}, "01-05 03, 01-12 03, 01-19 03"),
        ({"schedule": "0 0 13 * 5"}, "01-02 00, 01-09 00, 01-13 00"),
        ({"schedule": "0 0-23/2 * * *"}, "01-01 02, 01-01 04, 01-01 06"),
        ({"schedule": "0 */12 ? * sun"}, "01-04 00, 01-04 12, 01-11 00"),
        ({"schedule": "0 0 */10 * 5"}, "01-02 00, 01-09 00, 01-11 00"),
        ({"schedule": "0 0 */10 * ?"}, "01-11 00, 01-21 00, 01-31 00"),
        ({"schedule": "0 0 * * 1/2"}, "01-02 00, 01-05 00, 01-07 00"),
        ({"schedule": "0 0 * * MON-FRI/2"}, "01-02 00, 01-05 00, 01-07 00"),
        ({"schedule": "@hourly"}, "01-01 01, 01-01 02, 01-01 03"),
        ({"schedule": "@midnight"}, "01-02 00, 01-03 00, 01-04 00"),
        ({"schedule": "@weekly"}, "01-04 00, 01-11 00, 01-18 00"),
        ({"schedule": "@monthly"}, "02-01 00, 03-01 00, 04-01 00"),
        ({"schedule": "@annually"}, "01-01 00, 01-01 00, 01-01 00"),
        ({"timeZone": "Etc/UTC"}, "01-01 03, 01-02 03, 01-03 03"),
        ({"timeZone": "Asia/Tokyo"}, "01-01 18, 01-02 18, 01-03 18"),
        ({"schedule": "TZ=Asia/Tokyo 0 3 * * *"}, "01-01 18, 01-02 18, 01-03 18"),
    ],
)
def test_it_fires_when_kubernetes_would(read, spec, firings):
    job, said = read(cron_job(**spec))
    times = [START.timestamp()]
    for _ in range(3):
        times.append(next_firing(job["cron"], times[-1]))
    assert ", ".join(f"{datetime.fromtimestamp(at, UTC):%m-%d %H}" for at in times[1:]) == firings
    assert said == ""


def test_the_template_is_read_as_a_job_and_what_differs_is_said(read):
    limits = {"successfulJobsHistoryLimit": 0, "failedJobsHistoryLimit": 1, "startingDeadlineSeconds": 200}
    template = {"completions": 4, "parallelism": 2, "backoffLimitPerIndex": 1}
    job, said = read(cron_job(template, concurrencyPolicy="Replace", suspend=False, **limits))
    assert (job["count"], job["max_running"], job["retries"]) == (4, 2, 1)
    assert "the last job is not stopped" in said and all(key in said for key in limits)


def test_a_flag_replaces_the_schedule_or_lifts_it(read):
    assert "cron" not in read(cron_job(schedule="@every 1h", suspend=True), cron="none")[0]
    assert read(cron_job(), cron="CRON_TZ=UTC @daily")[0]["cron"] == "CRON_TZ=UTC @daily"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"suspend": True}, r"spec\.suspend.*cannot be paused"),
        ({"schedule": None}, r"spec\.schedule.*missing"),
        ({"schedule": "0 3 * *"}, r"spec\.schedule.*4 of five"),
        ({"schedule": "61 3 * * *"}, r"spec\.schedule.*minute"),
        ({"schedule": "@every 90m"}, r"spec\.schedule.*as a cron line"),
        ({"timeZone": "Mars/Base"}, r"spec\.timeZone.*no time zone"),
        ({"timeZone": "UTC", "schedule": "CRON_TZ=UTC @daily"}, "keep one"),
        ({"concurrencyPolicy": "Never"}, "Allow, Forbid or Replace"),
        ({"timezon": "UTC"}, "did you mean 'timeZone'"),
        ({"jobTemplate": None}, "container"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_its_place(read, spec, message):
    with pytest.raises(InputError, match=message):
        read(cron_job(**spec))
