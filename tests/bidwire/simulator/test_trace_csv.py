import pytest

from bidwire.simulator import inputs
from bidwire.simulator.sample import generate
from bidwire.simulator.trace import TraceJob
from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import Device, Hardware, Resources

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time\n"
JOBS = HEADER + "a,4000,1024,1,500,V100|T4,5,65\nb,8000,0,2,1000,,7,\n"
EXPECTED = [
    TraceJob("a", Resources(4000, 2**30, gpu_milli=500, gpu_models=("T4", "V100")), None, 5, 60),
    TraceJob("b", Resources(8000, gpu_milli=2000), None, 7, None),
]


def read(tmp_path, text, timed=True):
    path = tmp_path / "jobs.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return inputs.read_jobs(path, [], timed)


@pytest.mark.parametrize(
    "text",
    [
        JOBS,
        "\ufeff" + JOBS.replace("\n", "\r\n"),
        JOBS.replace("\n", "\r"),
        "sep=;\n" + JOBS.replace(",", ";"),
        JOBS.replace(",", "\t"),
        JOBS.replace(",", " , "),
        "Jobs, May\n\n" + JOBS.replace("\n", "\n,,,\n"),
        JOBS.replace(HEADER, HEADER.upper().replace("_", " ")),
        JOBS.replace("\nb", f"\n{HEADER}b"),
        JOBS.replace("4000", "4000.0").replace("8000", "8E+03"),
        f"```csv\n{JOBS}```\n",
        JOBS.replace("V100|T4", '"V100, T4"'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c,lots,0,0,0,,0,1", "column 2 (cpu_milli): 'lots' is not a plain number"),
        ("c,-1,0,0,0,,0,1", "column 2 (cpu_milli)"),
        ("c,4.000,0,0,0,,0,1", "column 2 (cpu_milli): write 4.000 as a whole number"),
        ("c,1,1e99,0,0,,0,1", "column 3 (memory_mib): 1e99 is above the limit"),
        ("c,1,0,2,500,,0,1", "column 5 (gpu_milli): a job with several GPUs"),
        ("c,1,0,1,0,,0,1", "column 5 (gpu_milli)"),
        ("c,1,0,0,500,,0,1", "column 4 (num_gpu)"),
        ("c,1,0,0,0,,9,1", "column 8 (deletion_time): the job ends at 1"),
        ("c,1,0", "column 4 (num_gpu): the value is missing"),
        ("c,4,000,0,0,0,,0,1", "column 9: the row has more cells"),
        ("c,1,0,1,500,T4\0,0,1", "column 6 (gpu_spec): 'T4\\x00' has a control character"),
        ("Total,1,0,0,0,,0,1", "column 1 (name): 'Total' looks like a row of totals"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_column(tmp_path, row, message):
    with pytest.raises(InputError) as error:
        read(tmp_path, f"{JOBS}\n{row}\n")
    assert f"jobs.csv, line 5, {message}" in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column name"),
        (HEADER, "has no jobs"),
        (JOBS.encode("utf-16"), "save the file as UTF-8"),
        (JOBS.replace("gpu_spec", "name"), "name is there twice"),
        (JOBS.replace("creation_time", "created"), "no column creation_time"),
        (JOBS.replace("a,4000", '"a,4000'), "line 2: .* Check the quotes"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_models_and_times_are_optional_without_timing(tmp_path):
    jobs = read(tmp_path, "name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1000,0,1,250\n", timed=False)
    assert jobs == [TraceJob("a", Resources(gpu_milli=250))]


def test_nodes_need_names_of_their_own(tmp_path):
    path = tmp_path / "nodes.csv"
    path.write_text("sn,cpu_milli,memory_mib,gpu,model\nn,8000,1024,2,T4\n")
    assert inputs.read_nodes(path)[0].hardware == Hardware(8000, 2**30, 0, (Device("T4"),) * 2)
    path.write_text(path.read_text() + "n,8000,1024,0,\n")
    with pytest.raises(InputError, match=r"line 3, column 1 .* already a node 'n'"):
        inputs.read_nodes(path)


def test_the_sample_is_what_its_generator_writes():
    assert inputs.SAMPLE_NODES.read_text() == "".join(generate.node_lines())
    assert inputs.SAMPLE_JOBS.read_text() == "".join(generate.job_lines())
