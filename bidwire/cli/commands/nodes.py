"""`bidwire nodes`: lists the nodes, the use of each GPU, and why idle GPU is idle."""

from collections import defaultdict
from itertools import groupby

import click

from bidwire.cli.display.output import print_json, print_lines, print_table, say, shown_state
from bidwire.cli.display.use import describe_use, idle_holders
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.node_description import OWN_LABELS
from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.model.units import format_duration, format_milli, format_size
from bidwire_shared.protocol.node_views import GpuView, NodeView

_CLASSES = {
    "q3_satisfied": "usable",
    "q2_lack_gpu": "too little GPU is free in one place",
    "q4_lack_cpu": "the node lacks CPU",
    "q1_lack_both": "the node lacks both CPU and GPU",
    "xl_satisfied": "the task needs no GPU",
    "xr_lack_cpu": "the task needs no GPU, and the node lacks CPU",
    "no_access": "the task wants another model",
}


@click.command()
@client_command
async def nodes(client: AsyncClient, as_json: bool) -> None:
    """List the nodes, the use of each GPU, and why idle GPUs are idle.

    HELD is what tasks were awarded, and IN USE what they are measured to use.
    FRAG is how much free GPU a node's tasks leave in a form that recent jobs could not use.

    \b
    Example:
      bidwire nodes
    """
    found = await client.nodes()
    if as_json:
        print_json(found)
    elif found:
        print_nodes(found)
    else:
        say("no node has joined: `bidwire node` starts one")


def print_nodes(views: list[NodeView]) -> None:
    print_table(
        [
            "NAME",
            "STATE",
            "POOL",
            "TASKS",
            "CPU HELD",
            "MEMORY HELD",
            "GPUS HELD",
            "IN USE",
            "FRAG",
            "LABELS",
        ],
        map(_row, views),
    )
    notes = [f"{v.name} withholds {g.id}: {g.withheld}" for v in views for g in v.gpus if g.withheld]
    notes += [f"{view.name} is suspended {view.suspended}" for view in views if view.suspended]
    if names := [view.name for view in views if view.cannot_confine and not view.trusts]:
        nodes = names[0] if len(names) == 1 else f"{len(names):,} nodes"
        notes.append(f"{nodes} cannot confine invited clients' processes: see `bidwire doctor`")
    if notes:
        print_lines("", *notes)
    _print_volumes(views)
    _print_idle_holders(views)
    _print_idle_gpu([view for view in views if view.state != "lost"])


def _row(node: NodeView) -> list[object]:
    total, free = node.total, node.free
    return [
        node.name,
        shown_state(node),
        node.pool,
        node.running,
        f"{format_milli(total.cpu_milli - free.cpu_milli)}/{format_milli(total.cpu_milli)}",
        f"{format_size(total.memory_bytes - free.memory_bytes)}/{format_size(total.memory_bytes)}",
        _gpu_use(node.gpus),
        describe_use(node),
        f"{node.stranded_gpu_milli / WHOLE_GPU:.2f}" if node.gpus else None,
        ",".join(f"{key}={value}" for key, value in node.labels.items() if key not in OWN_LABELS),
    ]


def _gpu_use(gpus: list[GpuView]) -> str:
    """Such as "T4 [100% 50% 0% withheld]"."""

    def use(gpu: GpuView) -> str:
        return "withheld" if gpu.withheld else f"{(WHOLE_GPU - gpu.free_milli) / 10:g}%"

    return " ".join(
        f"{model} [{' '.join(map(use, same))}]" for model, same in groupby(gpus, lambda g: g.model)
    )


def _print_volumes(views: list[NodeView]) -> None:
    rows = [
        [
            node.name,
            volume.folder,
            volume.kind,
            format_size(volume.size_bytes),
            f"withheld: {volume.withheld}" if volume.withheld else format_size(volume.free_bytes),
        ]
        for node in views
        for volume in node.volumes
    ]
    if rows:
        print_lines("")
        print_table(["NODE", "VOLUME", "KIND", "SIZE", "FREE"], rows)


def _print_idle_holders(views: list[NodeView]) -> None:
    rows = [
        [
            f"{node.name} GPU {place}",
            format_milli(holder.gpu_milli),
            format_duration(round(holder.idle_s or 0)),
            holder.owner,
            holder.job,
            holder.job_name,
            holder.index,
        ]
        for node, place, holder in idle_holders(views)
    ]
    if rows:
        print_lines("")
        print_table(["HELD AND IDLE", "SHARE", "FOR", "OWNER", "JOB", "NAME", "TASK"], rows)


def _print_idle_gpu(views: list[NodeView]) -> None:
    idle: defaultdict[str, float] = defaultdict(float)
    for view in views:
        for name, milli in view.idle_gpu_milli.items():
            idle[name] += milli
    if total := sum(idle.values()):
        print_lines("")
        print_table(
            ["IDLE GPUS", "SHARE", "FOR A TASK LIKE THE RECENT ONES"],
            (
                [f"{milli / WHOLE_GPU:.2f}", f"{milli / total:.0%}", _CLASSES.get(name, name)]
                for name, milli in sorted(idle.items(), key=lambda item: -item[1])
                if milli
            ),
        )
