"""The engines of one node, and which of them have been found to work."""

import importlib
from collections.abc import Callable, Collection

import anyio

from bidwire_node.check_result import CheckResult
from bidwire_node.engines import Engine
from bidwire_node.keeper.protocol import NODE_FAILED, Staged, StartError
from bidwire_node.settings import NodeSettings
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import ENGINES, JobSpec
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.wire import clip

_CHECK_AGAIN_S = 60.0


class EngineSet:
    """Only `process` is on offer before `check` has run."""

    def __init__(self, settings: NodeSettings, node_id: str) -> None:
        self._settings, self._node_id = settings, node_id
        self._named = named = settings.engines
        self._loaded: dict[str, Engine] = {}
        self._first_checks = {name: anyio.Event() for name in named or ENGINES if name != "process"}
        self._troubles: dict[str, str] = {}
        self._working = {"process"}.intersection(named or ENGINES)

    @property
    def offered(self) -> tuple[str, ...]:
        return tuple(name for name in ENGINES if name in self._working)

    def __getitem__(self, name: str) -> Engine:
        if name not in self._loaded:
            module = importlib.import_module(f"bidwire_node.engines.{name}")
            self._loaded[name] = module.Runner(self._settings, self._node_id)
        return self._loaded[name]

    async def check(
        self, held: Collection[Staged], on_change: Callable[[], None], devices: tuple[str, ...] = ()
    ) -> None:
        """Goes on until all work: a daemon may start after the agent. `devices` are the real GPUs' ids."""

        async def check_until_it_works(name: str) -> None:
            while trouble := await self[name].check(held):
                if name not in self._troubles:
                    say = log.warning if self._named else log.info
                    say("an engine is not on offer", engine=name, reason=trouble)
                self._troubles[name] = trouble
                self._first_checks[name].set()
                await anyio.sleep(_CHECK_AGAIN_S)
            self._working.add(name)
            self._first_checks[name].set()
            on_change()
            if devices:
                await self[name].watch_gpus(devices)

        async with anyio.create_task_group() as tasks:
            for name in self._first_checks:
                tasks.start_soon(check_until_it_works, name)

    async def await_named(self) -> None:
        """Wait for the first checks of the named engines. Raises ClusterError if none of those works."""
        for name in self._named:
            await self._checked(name)
        if not self._working:
            causes = "; ".join(f"{name}: {trouble}" for name, trouble in self._troubles.items())
            raise ClusterError(f"this machine cannot run the engine {causes}", "no_engine")

    async def _checked(self, name: str) -> None:
        if name in self._first_checks:
            await self._first_checks[name].wait()

    def check_job(self, spec: JobSpec) -> CheckResult | None:
        """None if `look_up` has to run first."""
        name = spec.engine
        if name in self._working:
            return self[name].check_job(spec)
        if name in self._first_checks and name not in self._troubles:
            return None
        return CheckResult(self._refusal(name), for_good=name not in self._first_checks)

    async def look_up(self, spec: JobSpec) -> None:
        await self._checked(spec.engine)
        if spec.engine in self._working:
            await self[spec.engine].look_up(spec)

    async def working(self, name: str) -> Engine:
        """An award may be for the previous agent's offer, and come before this one's check has ended."""
        await self._checked(name)
        if name not in self._working:
            raise StartError(NODE_FAILED, self._refusal(name))
        return self[name]

    def _refusal(self, name: str) -> str:
        trouble = f": {self._troubles[name]}" if name in self._troubles else ""
        return clip(f"the node does not offer the engine {quoted(name)}{trouble}")
