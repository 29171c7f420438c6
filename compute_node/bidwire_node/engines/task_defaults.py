"""The variables that make programs keep to a task's cores and print at once, unless the job sets them."""

from collections.abc import Collection

from bidwire_shared.model.job import JobSpec

_UNBUFFERED = {"PYTHONUNBUFFERED": "1", "GFORTRAN_UNBUFFERED_PRECONNECTED": "y"}
# Each with the variables that it would override, and so gives way to.
_THREAD_COUNTS = {
    "OMP_NUM_THREADS": (),
    "MKL_NUM_THREADS": ("OMP_NUM_THREADS", "MKL_DOMAIN_NUM_THREADS"),
    "OPENBLAS_NUM_THREADS": ("OMP_NUM_THREADS", "GOTO_NUM_THREADS"),
    "BLIS_NUM_THREADS": ("OMP_NUM_THREADS",),
    "NUMEXPR_NUM_THREADS": ("OMP_NUM_THREADS", "NUMEXPR_MAX_THREADS"),
    "TF_NUM_INTRAOP_THREADS": (),
    "VECLIB_MAXIMUM_THREADS": (),
    "NUMBA_NUM_THREADS": (),
    "RAYON_NUM_THREADS": (),
    "POLARS_MAX_THREADS": (),
    "JULIA_NUM_THREADS": (),
    "JULIA_CPU_THREADS": (),
    "GOMAXPROCS": (),
    "LOKY_MAX_CPU_COUNT": (),
    "PYTHON_CPU_COUNT": (),
}
_GIVEN_WAY_TO = frozenset(_THREAD_COUNTS).union(_UNBUFFERED, *_THREAD_COUNTS.values())
# NumExpr prints an error for more.
_MOST_NUMEXPR_THREADS = 64


def cores(spec: JobSpec) -> int:
    """At least one: to most libraries, 0 means all of the machine's."""
    return max(1, -(-spec.resources.cpu_milli // 1000))


def default_variables(spec: JobSpec, given: Collection[str] = ()) -> dict[str, str]:
    """`given` names what is set beside the job's `env`, as by an image."""
    # Across nodes, the launchers are told to start a worker for each GPU.
    workers = spec.resources.gpu_count if spec.nodes > 1 else 1
    count = max(cores(spec) // (workers or 1), 1)
    defaults = dict.fromkeys(_THREAD_COUNTS, str(count)) | _UNBUFFERED
    defaults["NUMEXPR_NUM_THREADS"] = str(min(count, _MOST_NUMEXPR_THREADS))
    if not (chosen := _GIVEN_WAY_TO.intersection([*spec.env, *given])):
        return defaults
    return {
        name: value
        for name, value in defaults.items()
        if name not in chosen and chosen.isdisjoint(_THREAD_COUNTS.get(name, ()))
    }
