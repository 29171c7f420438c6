"""Every option of sbatch and srun. A prefix means what it does in Slurm only if all of them are known."""

from __future__ import annotations

from .arguments import Grammar, Option

# Nothing that they ask for exists here, or it is a hint that leaves the result as it is.
_IDLE = """
    -A,account= acctg-freq= comment= consolidate-segments contiguous -S,core-spec= cores-per-socket=
    cpu-freq= delay-boot= extra= -B,extra-node-info= gpu-freq= gres-flags= hint= -L,licenses= mail-type=
    mail-user= mcs-label= mem-bind= network= -k,no-kill[=] ntasks-per-core= oom-kill-step[=]
    -s,oversubscribe power= prefer= priority= profile= propagate[=] -q,qos= reboot reservation=
    resv-ports[=] segment= sockets-per-node= spread-job spread-segments stepmgr switches= thread-spec=
    threads-per-core= time-min= tmp= tres-bind= use-min-nodes -v,verbose wckey= -M,clusters= cluster=
    cluster-constraint=
"""
_IDLE_IN_SBATCH = "get-user-env[=] kill-on-invalid-dep= wait-all-nodes="
_IDLE_IN_SRUN = """
    accel-bind= external-launcher
    bcast[=] bcast-exclude= compress[=] cpu-bind= cpu_bind= -X,disable-status -I,immediate[=]
    msg-timeout= -E,preserve-env quit-on-interrupt send-libs[=] slurmd-debug= -T,threads= -W,wait= whole
"""
# Each with what to do instead.
_REFUSED = {
    "bb=": "there are no burst buffers: copy the files in the script",
    "bbf=": "there are no burst buffers: copy the files in the script",
    "container=": "start the container in the script, or use `bidwire submit --image`",
    "container-id=": "start the container in the script, or use `bidwire submit --image`",
    "container-image=": "start the container in the script, or use `bidwire submit --image`",
    "gid=": "a task runs as its node's user: see `bidwire node --run-as`",
    "uid=": "a task runs as its node's user: see `bidwire node --run-as`",
    "gpus-per-socket=": "sockets are not counted: use --gpus-per-node",
    "ntasks-per-socket=": "sockets are not counted: use --ntasks-per-node",
    "-F,nodefile=": "name the nodes with --nodelist",
}
_REFUSED_IN_SBATCH = {
    "batch=": "the script runs on the job's first node: use --constraint",
    "export-file=": "export the variables before you submit, or name them in --export",
}
_REFUSED_IN_SRUN = {
    "epilog=": "call it in the script",
    "prolog=": "call it in the script",
    "task-epilog=": "call it in the command",
    "task-prolog=": "call it in the command",
    "het-group=": "a job's nodes are all alike: submit a job for each part",
    "multi-prog": "choose each task's program by $SLURM_PROCID",
    "x11[=]": "no display is forwarded",
}
_COMMON = """
    -b,begin= -D,chdir= -C,constraint= cpus-per-gpu= -c,cpus-per-task= deadline= -d,dependency=
    -m,distribution= -e,error= -x,exclude= exclusive[=] export= gpu-bind= -G,gpus= gpus-per-node=
    gpus-per-task= gres= -h,help -H,hold -i,input= -J,job-name= mem= mem-per-cpu= mem-per-gpu= mincpus=
    nice[=] -w,nodelist= -N,nodes= -n,ntasks= ntasks-per-gpu= ntasks-per-node= tasks-per-node= open-mode=
    -o,output= -O,overcommit -p,partition= -Q,quiet signal= test-only -t,time= tres-per-task= usage
    -V,version
"""
_IN_SBATCH = "-a,array= ignore-pbs no-requeue parsable requeue -W,wait workdir= wrap="
_IN_SRUN = "exact jobid= -K,kill-on-bad-exit[=] -l,label mpi= overlap pty -r,relative= -u,unbuffered"

SBATCH = Grammar(" ".join([_IDLE, _IDLE_IN_SBATCH, *_REFUSED, *_REFUSED_IN_SBATCH, _COMMON, _IN_SBATCH]))
SRUN = Grammar(" ".join([_IDLE, _IDLE_IN_SRUN, *_REFUSED, *_REFUSED_IN_SRUN, _COMMON, _IN_SRUN]))
IDLE = frozenset(Grammar(f"{_IDLE} {_IDLE_IN_SBATCH}").takes)

_ADVICE = {
    name: advice
    for declared, advice in {**_REFUSED, **_REFUSED_IN_SBATCH, **_REFUSED_IN_SRUN}.items()
    for name in Grammar(declared).takes
}
_OTHER_NAMES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "cluster": "clusters"}


def honoured(options: list[Option]) -> list[Option]:
    """Each under its usual name. Refuses one that would change the result, and that nothing here can do."""
    for option in options:
        if option.name in _ADVICE:
            raise option.refusal(f"this cannot be honoured: {_ADVICE[option.name]}")
    return [option._replace(name=_OTHER_NAMES.get(option.name, option.name)) for option in options]
