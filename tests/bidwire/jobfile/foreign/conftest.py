import json

import pytest

from bidwire.jobfile import job_document, load_job
from bidwire.jobfile.fields import read_fields


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives a file's job in job-file form, which must read back unchanged, and the warnings as one text."""
    folder = tmp_path_factory.mktemp("foreign")

    def read(content, name="job.yaml", **overrides):
        said = []
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content, indent="\t"))
        spec = load_job(folder / name, read_fields(overrides, ""), said.append)
        (folder / "again.json").write_text(json.dumps(job_document(spec)))
        assert load_job(folder / "again.json", warn=lambda _: None) == spec
        return job_document(spec), "\n".join(said)

    return read
