import itertools
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.model.job_check import check_job
from bidwire_shared.model.sweep import fill

SHELLS = [
    pytest.param(name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed"))
    for name in ("dash", "bash")
]
AWKWARD = [
    *("a  b", " ", "it's", '"q"', "$(touch ran)", "`touch ran`", "'; touch ran; '", '"; touch ran; "'),
    *("$HOME", "*", "é ü 日本", "-n", "--help", "a\nb", "\nEOF\ntouch ran\n", "\\", "\\n", "#", "~", "%s"),
    *("{{item}}", "{{index}}", "{a,b}", "", ")", "a[$(touch ran)]", "\t", "!!"),
]
VALUES = st.lists(
    st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")),
    max_size=3,
).map("".join)
# Each script prints what follows it, with the value in place of @.
PLACES = {
    "say {{item}}": "<@>",
    "say {{ item }} {{index}}": "<@><0>",
    "say a{{item}}b{{item}}": "<a@b@>",
    'say "a {{item}} b"': "<a @ b>",
    "say 'a {{item}} b'": "<a @ b>",
    """say "it's {{item}}" 'a "{{item}}"'""": """<it's @><a "@">""",
    r"say \"{{item}}\' \\{{item}}": "<\"@'><\\@>",
    r'say "\"{{item}}" "\{{item}}" "${{item}}" ${{item}}': '<"@><\\@><$@><$@>',
    "say a#{{item}} # it's {{item}}": "<a#@>",
    "# don't\nsay {{item}}": "<@>",
    "say a \\\n {{item}}": "<a><@>",
    'v={{item}}; say "$v"': "<@>",
    'export w={{item}}; say "$w"': "<@>",
    'say "$(say {{item}})"': "<<@>>",
    """say "$(say "{{item}}" '{{item}}') {{item}}" """: "<<@><@> @>",
    'say "`say {{item}}`"': "<<@>>",
    'say "$(case a in a) say {{item}};; esac) {{item}}"': "<<@> @>",
    'say "$( (say {{item}}) ) {{item}}"': "<<@> @>",
    'say "${unset_name:-a}{{item}}" $((1 << 2)) {{item}}': "<a@><4><@>",
    "(say {{item}}) | cat": "<@>",
    "f() { say {{item}}; }; f other": "<@>",
    'IFS=ab; for v in {{item}}; do say "$v"; done': "<@>",
    "case x{{item}} in x{{item}}y*) say no;; x{{item}}) say yes;; esac": "<yes>",
    'set -- 1 2; say {{item}} "$@" $#': "<@><1><2><2>",
    'cat <<EOF\nit\'s "{{item}}" $((1 + 1))\nEOF': 'it\'s "@" 2\n',
    "cat <<'EOF'\n$HOME \\ `a` {{item}}\nEOF": "$HOME \\ `a` @\n",
    "cat <<-EOF | cat\n\t{{item}}.\n\tEOF\nsay {{item}}": "@.\n<@>",
    "cat <<'EOF'\ndon't\nEOF\nsay {{item}}": "don't\n<@>",
    "say '{{.Id}}' {{item}}": "<{{.Id}}><@>",
    """sh -c 'printf "<%s>" "$1"' sh {{item}}""": "<@>",
}
SAY = 'say() { printf "<%s>" "$@"; }\n'


def sweep(*command, values=("a",), **fields):
    spec = JobSpec(command=command, matrix={"item": tuple(values)}, count=len(values), **fields)
    check_job(spec)
    return spec


def task(*command, value, **fields):
    return fill(sweep(*command, values=[value], **fields).without_values(), 0, (value,))


def printed(argv, folder):
    done = subprocess.run(argv, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    assert (done.returncode, done.stderr, list(folder.iterdir())) == (0, b"", [folder / "bait"])
    return done.stdout.decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has one file, so that a * which is not quoted shows."""
    made = tmp_path_factory.mktemp("sweep")
    (made / "bait").touch()
    return made


@pytest.mark.parametrize("shell", SHELLS)
@settings(max_examples=60)
@given(value=VALUES, places=st.permutations(list(PLACES)))
@example(value="".join(AWKWARD), places=list(PLACES))
@example(value="", places=list(PLACES))
@example(value="*", places=list(PLACES))
def test_a_value_stays_text_wherever_it_stands_in_a_script(folder, shell, value, places):
    script = task(SAY + "\n".join(places), value=value, shell=True).command[0]
    assert printed([shell, "-c", script], folder) == "".join(PLACES[p].replace("@", value) for p in places)


WRAPPERS = ["%s", 'printf %%s "$(%s)"', "(%s)", "{ %s; }", "if true; then %s; fi", 'v=$(%s); printf %%s "$v"']
PIECES = {"{{item}}": "@", "'{{item}}'": "@", '"{{item}}"': "@", "'\"'": '"', '"\'"': "'", "\\'": "'"}
PIECES |= {"')'": ")", '"("': "(", "x#": "x#", "'$('": "$(", "'`'": "`", "\\\\": "\\", "'<<a'": "<<a"}


@pytest.mark.parametrize("shell", SHELLS)
@settings(max_examples=60)
@given(
    value=VALUES,
    pieces=st.lists(st.sampled_from(list(PIECES)), min_size=1, max_size=8),
    wrappers=st.lists(st.sampled_from(WRAPPERS), max_size=4),
)
def test_a_value_stays_text_in_any_nesting_of_quotes(folder, shell, value, pieces, wrappers):
    script = "say " + "".join(pieces)
    for wrapper in wrappers:
        script = wrapper % f" {script}"
    expected = "".join(PIECES[piece].replace("@", value) for piece in pieces)
    script = task(SAY + script, value=value, shell=True).command[0]
    assert printed([shell, "-c", script], folder) == f"<{expected}>"


@pytest.mark.parametrize("value", AWKWARD)
def test_without_a_shell_a_value_is_filled_in_once_as_it_is(value):
    filled = task("cat", "{{item}}", "--x={{item}}.{{index}}", value=value, env={"V": "{{item}}"})
    assert (filled.command, filled.env) == (("cat", value, f"--x={value}.0"), {"V": value})


@pytest.mark.parametrize("before", [["sh", "-c"], ["env", "A=1", "/bin/sh", "-eu", "-c"]])
def test_the_script_of_a_shell_in_a_list_is_a_script_too(folder, before):
    value = "".join(AWKWARD)
    filled = task(*before, 'printf "<%s>" {{item}} "$1"', "sh", "{{item}}", value=value)
    assert printed(filled.command, folder) == f"<{value}>" * 2


def test_the_script_of_an_entrypoint_is_a_script_too(folder):
    fields = {"engine": "container", "image": "a", "entrypoint": ("/bin/sh",)}
    filled = task("-c", "printf %s {{item}}", value="$(touch ran)", **fields)
    assert printed(filled.entrypoint + filled.command, folder) == "$(touch ran)"


def test_a_value_that_is_the_whole_script_is_run(folder):
    assert printed(task("sh", "-c", "{{item}}", value="echo a | cat").command, folder) == "a\n"


READ_AGAIN = [
    "eval echo {{item}}",
    "ssh host echo {{item}}",
    "sudo -u bob /usr/bin/ssh host echo {{item}}",
    "ls | xargs -n 1 ssh host echo {{item}}",
    "bash <<< 'echo {{item}}'",
    "trap 'echo {{item}}' EXIT",
    "sh -c 'echo {{item}}'",
    'ls | xargs bash -c "echo {{item}}"',
    "sh <<EOF\necho {{item}}\nEOF",
    "echo $(( {{item}} + 1 ))",
    "[[ {{item}} -gt 1 ]]",
    "a[{{item}}]=1",
    "echo ${a:{{item}}}",
    "echo ${a:-{{item}}}",
    "echo ${a[{{item}}]}",
    "echo $'{{item}}'",
]


@pytest.mark.parametrize("script", READ_AGAIN)
def test_where_a_shell_would_read_a_value_again_only_a_plain_one_is_taken(script):
    plain = sweep(script, values=["7"], shell=True)
    with pytest.raises(InputError, match="would not stay text"):
        sweep(script, values=["7", "a[$(touch ran)]"], shell=True)
    with pytest.raises(InputError, match="would not stay text"):
        fill(plain.without_values(), 0, ("a;b",))


def test_a_number_can_be_reckoned_with(folder):
    script = task("echo $(( {{item}} * 2 + {{index}} ))", value="-21", shell=True).command[0]
    assert printed(["sh", "-c", script], folder) == "-42\n"


@given(
    st.lists(st.sampled_from([*"'\"`$(){}[]\\<#\n -;", "{{item}}", "EOF", "case ", "sh -c "]), max_size=30)
)
def test_any_script_is_filled_or_refused(pieces):
    try:
        script = task(": " + "".join(pieces), value="a;b", shell=True).command[0]
    except InputError:
        return
    assert "a;b" not in script.removeprefix("bidwire_value_0='a;b'; ")


def test_tasks_go_through_the_combinations_with_the_last_name_fastest():
    matrix = {"lr": ("0.1", "0.01"), "seed": ("1", "2", "3")}
    spec = JobSpec(command=("a", "{{lr}}", "{{seed}}"), matrix=matrix, count=6)
    commands = [fill(spec.without_values(), i, spec.values_of(i)).command[1:] for i in range(6)]
    assert commands == list(itertools.product(*matrix.values()))


def test_a_job_that_is_no_sweep_keeps_its_braces():
    spec = JobSpec(command=("echo", "{{index}} {{other}}"), count=2)
    check_job(spec)
    assert fill(spec, 1, ()) == spec


def test_values_are_filled_into_inputs_and_outputs_and_escaped_in_an_address():
    inputs = (
        Input("https://host/{{item}}?v={{item}}", "in/{{item}}"),
        Input("s3://bucket/{{item}}", "object"),
        Input("", "note", b"{{item}}"),
    )
    filled = task("a", value="é #&?", inputs=inputs, outputs=("out/{{item}}",))
    assert filled.inputs == (
        Input("https://host/%C3%A9%20%23%26%3F?v=%C3%A9%20%23%26%3F", "in/é #&?"),
        Input("s3://bucket/é #&?", "object"),
        Input("", "note", "é #&?".encode()),
    )
    assert filled.outputs == ("out/é #&?",)


@pytest.mark.parametrize("value", ["../up", "/etc", "a/../../b", "x" * 256])
def test_a_value_cannot_lead_a_path_out_of_the_folder(value):
    with pytest.raises(InputError, match="with item="):
        sweep("a", values=["fine", value], outputs=("{{item}}",))
    with pytest.raises(InputError, match="the output"):
        fill(sweep("a", outputs=("{{item}}",)).without_values(), 0, (value,))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": ("a", "{{LR}}")}, "did you mean {{lr}}"),
        ({"command": ("a", "{{matrix.lr}}")}, "did you mean {{lr}}"),
        ({"env": {"A": "{{seed}}"}}, "the sweep has {{lr}}, {{index}}"),
        ({"workdir": "/{{lr}}"}, "stands in workdir"),
        ({"count": 3}, "the sweep makes it 1"),
        ({"matrix": {"lr": ()}}, "no values"),
        ({"matrix": {"index": ("1",)}}, "another name"),
        ({"matrix": {"a b": ("1",)}}, "cannot name"),
        ({"matrix": {"lr": ("\0",)}}, "NUL"),
        ({"matrix": {"lr": ("x" * 20_000,)}}, "limit of 16KiB"),
        ({"matrix": {"lr": ("x" * 16_000,)}, "command": ("a", "{{lr}}" * 20)}, "limit of 256KiB"),
        ({"matrix": dict.fromkeys("abc", ("1",) * 101)}, "1,030,301 tasks"),
        ({"command": ("$(" * 40 + "{{lr}}",), "shell": True}, "nests deeper"),
    ],
)
def test_a_bad_sweep_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InputError, match=cause):
        check_job(JobSpec(**{"command": ("a",), "matrix": {"lr": ("1",)}} | fields))
