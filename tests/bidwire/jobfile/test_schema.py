import json
import tomllib

import pytest
import yaml
from click.testing import CliRunner
from jsonschema import Draft7Validator

from bidwire.cli.commands.schema import schema
from bidwire.jobfile import job_document, load_job, make_job
from bidwire_shared.errors import InputError
from tests.bidwire.jobfile.test_jobfile import SAMPLES
from tests.bidwire.jobfile.test_keys import FORMS
from tests.places import ROOT

EXAMPLES = ROOT / "examples"
JOBS = [
    path
    for path in sorted(EXAMPLES.rglob("*"))
    if path.suffix in (".yaml", ".json", ".toml") and "autoscale" not in str(path.relative_to(EXAMPLES))
]


@pytest.fixture(scope="module")
def validator():
    printed = json.loads(CliRunner().invoke(schema).stdout)
    Draft7Validator.check_schema(printed)
    return Draft7Validator(printed)


@pytest.mark.parametrize("path", JOBS, ids=lambda path: str(path.relative_to(EXAMPLES)))
def test_an_example_and_its_dry_run_are_valid(validator, path):
    parse = tomllib.loads if path.suffix == ".toml" else yaml.safe_load
    validator.validate(parse(path.read_text()))
    validator.validate(job_document(load_job(path)))


def test_every_key_is_valid_in_its_usual_forms(validator):
    documents = [yaml.safe_load(SAMPLES["yaml"]), *(fields for _, fields, _ in FORMS)]
    # The schema has one spelling for each word, where the reader takes any letter case.
    for document in json.loads(json.dumps(documents).replace('"Source"', '"source"')):
        validator.validate(document)
    assert {"$schema", "engine", "publish", "requirements"}.union(*documents) == set(
        validator.schema["properties"]
    )


def test_a_file_may_name_its_schema(validator, tmp_path):
    document = {"$schema": "job.schema.json", "command": ["ls"]}
    validator.validate(document)
    (tmp_path / "job.json").write_text(json.dumps(document))
    assert load_job(tmp_path / "job.json").command == ("ls",)


@pytest.mark.parametrize(
    "fields",
    [
        {"comand": "ls"},
        {"resources": {"memroy": "1G"}},
        {"resources": {"memory": 8}},
        {"resources": {"cpu": -1}},
        {"timeout": "30"},
        {"count": 0},
        {"type": "cron"},
        {"env": {"1A": "a"}},
        {"matrix": {"a": []}},
        {"inputs": [{"sorce": "a"}]},
        {"verify": {"replicas": 1}},
        {"pools": {"eu": {"wieght": 1}}},
    ],
    ids=str,
)
def test_the_schema_and_the_reader_refuse_the_same_mistakes(validator, fields):
    assert not validator.is_valid({"command": "ls"} | fields)
    with pytest.raises(InputError):
        make_job(**{"command": "ls"} | fields)
