"""The child that runs one WASI module: `FOLDER MODULE MEMORY_BYTES USER ARGV...`. Without those, a check."""

import json
import os
import pwd
import signal
import sys

import wasmtime

from bidwire_node.engines.wasm import CAUSE_FILE, ENV_PREFIX, VOLUMES
from bidwire_node.keeper.processes.spawn import become
from bidwire_node.keeper.protocol import CANNOT_RUN, OUT_OF_MEMORY, StartError
from bidwire_shared.model.units import format_size

_TRAPPED = 134
_TABLE_ELEMENTS = 10_000_000


def main(arguments: list[str]) -> int:
    # Python would act on these only once the module returns.
    for number in signal.SIGINT, signal.SIGPIPE:
        signal.signal(number, signal.SIG_DFL)
    engine = wasmtime.Engine()
    if not arguments:
        return _run(wasmtime.Store(engine), b'(module (func (export "_start")))', "")
    folder, module, memory_bytes, user, *argv = arguments
    limit = format_size(int(memory_bytes)) if int(memory_bytes) else ""
    with open(CAUSE_FILE, "w", errors="replace") as cause, open(module, "rb") as code:
        store = wasmtime.Store(engine)
        store.set_wasi(_wasi(folder, argv))
        if limit:
            store.set_limits(int(memory_bytes), table_elements=_TABLE_ELEMENTS, tables=8, memories=1)
        if user:
            # Only now, because that user may be unable to read the interpreter and wasmtime.
            become(pwd.getpwnam(user))
        try:
            return _run(store, code.read(), limit)
        except StartError as failure:
            cause.write(str(failure))
            return failure.exit_code


def _wasi(folder: str, argv: list[str]) -> wasmtime.WasiConfig:
    wasi = wasmtime.WasiConfig()
    wasi.argv = argv
    wasi.env = [
        (name.removeprefix(ENV_PREFIX), value)
        for name, value in os.environ.items()
        if name.startswith(ENV_PREFIX)
    ]
    wasi.inherit_stdin()
    wasi.inherit_stdout()
    wasi.inherit_stderr()
    # Under both names, since some languages resolve relative paths against "." alone.
    wasi.preopen_dir(folder, "/")
    wasi.preopen_dir(folder, ".")
    for target, source in json.loads(os.environ.get(VOLUMES, "{}")).items():
        wasi.preopen_dir(source, target)
    return wasi


def _run(store: wasmtime.Store, code: bytes, limit: str) -> int:
    linker = wasmtime.Linker(store.engine)
    linker.define_wasi()
    advice = f"the task's limit is {limit}; raise it with --memory"
    try:
        start = linker.instantiate(store, wasmtime.Module(store.engine, code)).exports(store).get("_start")
    except wasmtime.ExitTrap as ended:
        return int(ended.code)
    except (wasmtime.WasmtimeError, wasmtime.Trap) as error:
        if limit and "exceeds memory limits" in str(error):
            raise StartError(OUT_OF_MEMORY, f"out of memory: {advice}") from None
        words = " ".join(str(error)[:2000].split())
        raise StartError(CANNOT_RUN, f"cannot load the module: {words}") from None
    if not isinstance(start, wasmtime.Func) or start.type(store).params:
        raise StartError(CANNOT_RUN, "the module has no _start function: build it as a WASI command")
    try:
        start(store)
    except wasmtime.ExitTrap as ended:
        return int(ended.code)
    except (wasmtime.WasmtimeError, wasmtime.Trap) as error:
        print(error, file=sys.stderr)
        # A module that is refused memory is only told so, and most then abort.
        hint = f". If it ran out of memory, {advice}" if limit else ""
        last_line = str(error).strip().rpartition("\n")[2].strip()
        raise StartError(_TRAPPED, f"the module trapped ({last_line}){hint}") from None
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
