"""The JSON Schema of job files, made from the table that reads them."""

from collections.abc import Mapping

from bidwire.jobfile.fields import FIELDS, SCHEMA_KEY, Field, Section
from bidwire.jobfile.value_schemas import Schema, record


def job_schema() -> Schema:
    """Draft 7, which editors know best. Nothing is required, since flags may supply any field."""
    schema = _of_section(FIELDS)
    schema["properties"][SCHEMA_KEY] = {"type": "string"}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Bidwire job"} | schema


def _of_section(fields: Mapping[str, Field | Section]) -> Schema:
    return record(
        **{
            key: {"description": field.help}
            | (_of_section(field.fields) if isinstance(field, Section) else field.shape)
            for key, field in fields.items()
        }
    )
