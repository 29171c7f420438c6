"""Fills in a Bacalhau file's template variables, such as {{.region}}, from `--env`."""

import re
from collections.abc import Mapping

from bidwire.jobfile.foreign.unsupported import Unsupported
from bidwire.manifests.field import FieldError, File
from bidwire_shared.model.job import MAX_SPEC_BYTES
from bidwire_shared.model.units import format_size, quoted

_ACTION = re.compile(r'\{\{((?:"[^"\n]{0,200}+"|[^{}"\n]{1,200}+){1,9}+)\}\}')
_NAME = r'(?:\.(\w+)|\(?index \. "(\w+)"\)?)'
_TEXT = r'(?:"([^"\\]*)"|([0-9.]+))'
# Groups 1 and 2 are the name, and 3 and 4 the default.
_VARIABLE = re.compile(rf"(?:or )?{_NAME}(?:(?: \| default)? {_TEXT})?")
_OTHER_GO = re.compile(r"(?:if|range|with|define|template) |(?:end|else)\Z|(?:.*[ (])?\.[A-Za-z]")
# Characters for private use, which YAML takes as plain text in any place.
_MARK = re.compile("\ue000([0-9]{1,9})\ue001")


def with_variables(
    file: File, text: str, given: Mapping[str, str], unsupported: Unsupported
) -> tuple[File, str]:
    """The text with a mark for each variable, and a file that reads each mark as its value.

    A value goes in only after parsing, so its quotes, colons and line breaks stay text.
    """
    values: dict[str, str] = {}
    lines = text.split("\n")
    size = 0

    def mark(found: re.Match[str]) -> str:
        nonlocal size
        action = re.sub(r"\A\((or .*)\)\Z", r"\1", found[1].strip("- \t"))
        if literal := re.fullmatch(r'"([^"\\]*)"', action):
            value, problem = literal[1], ""
        elif variable := _VARIABLE.fullmatch(action):
            name, default = variable[1] or variable[2], variable[4] or variable[3]
            # 1 will do as a count, a size or a name, so that the rest of the file can be checked.
            value = given.get(name, "1" if default is None else default)
            problem = f"the template variable {name} has no value: give it with --env {name}=VALUE"
            problem = problem if name not in given and default is None else ""
        elif _OTHER_GO.match(action):
            value, problem = "1", f"of templates, Bidwire reads variables only: write {quoted(found[0])} out"
        else:
            return found[0]
        if problem and is_comment:
            return found[0]
        if (size := size + len(value)) > MAX_SPEC_BYTES:
            problem = f"the template's values are above the limit of {format_size(MAX_SPEC_BYTES)}: use files"
        if problem:
            unsupported.add(FieldError(file, number, found.start(), "", problem))
        values[key := str(len(values))] = value
        return f"\ue000{key}\ue001"

    for number, line in enumerate(lines):
        is_comment = line.lstrip().startswith("#")
        lines[number] = _ACTION.sub(mark, line)

    def fill(typed: str) -> str:
        return _MARK.sub(lambda found: values.get(found[1], found[0]), typed)

    return file._replace(fill=fill), "\n".join(lines)
