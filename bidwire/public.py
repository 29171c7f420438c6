"""The names that `bidwire` exports. `X as X` is how type checkers know an export."""

# isort: skip_file
from bidwire.client.async_client import AsyncClient as AsyncClient, AsyncJob as AsyncJob
from bidwire.client.forwarding import AsyncForward as AsyncForward
from bidwire.client.log_reader import LogPiece as LogPiece
from bidwire.client.streams import (
    AsyncStream as AsyncStream,
    StreamPiece as StreamPiece,
    StreamResult as StreamResult,
)
from bidwire.client.sync_streams import Forward as Forward, Stream as Stream
from bidwire.client.sync_client import Client as Client, Job as Job
from bidwire.executor.errors import BrokenExecutorError as BrokenExecutorError
from bidwire.executor.executor import Executor as Executor
from bidwire.local.temporary.context_manager import TemporaryCluster as TemporaryCluster
from bidwire_shared.errors import (
    BidwireError as BidwireError,
    ClusterError as ClusterError,
    InputError as InputError,
)
from bidwire_shared.model.job import (
    GitState as GitState,
    Input as Input,
    JobSpec as JobSpec,
    Mount as Mount,
    Origin as Origin,
    PoolShare as PoolShare,
    Producer as Producer,
    Terminal as Terminal,
    Verify as Verify,
)
from bidwire_shared.model.requirements import Requirements as Requirements
from bidwire_shared.model.resources import Resources as Resources
from bidwire_shared.protocol.messages import Fragmentation as Fragmentation
from bidwire_shared.protocol.owner_views import OwnerUsage as OwnerUsage, UserView as UserView
from bidwire_shared.protocol.streams import Route as Route
from bidwire_shared.protocol.views import (
    Amounts as Amounts,
    AttemptUsage as AttemptUsage,
    AttemptView as AttemptView,
    AuditEntry as AuditEntry,
    AutoscaleView as AutoscaleView,
    BidEvent as BidEvent,
    Change as Change,
    CheckpointView as CheckpointView,
    Explanation as Explanation,
    Finding as Finding,
    GpuHolder as GpuHolder,
    GpuShare as GpuShare,
    GpuView as GpuView,
    InstanceView as InstanceView,
    JobStatus as JobStatus,
    JobStorage as JobStorage,
    JobSummary as JobSummary,
    MemberView as MemberView,
    MetricPoint as MetricPoint,
    NodeUse as NodeUse,
    NodeVerdict as NodeVerdict,
    NodeView as NodeView,
    Notification as Notification,
    OwnerStorage as OwnerStorage,
    PoolView as PoolView,
    Preemption as Preemption,
    SecretView as SecretView,
    Series as Series,
    StoppedTask as StoppedTask,
    Storage as Storage,
    TaskView as TaskView,
    UsageView as UsageView,
    UsePoint as UsePoint,
    VerdictGroup as VerdictGroup,
)
