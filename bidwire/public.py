"""The names that `bidwire` exports. `X as X` is how type checkers know an export."""

# isort: skip_file
from bidwire.client.async_client import AsyncClient as AsyncClient, AsyncJob as AsyncJob
from bidwire.client.buying import plan as plan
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
from bidwire_shared.model.volumes import VolumeRequest as VolumeRequest
from bidwire_shared.protocol.history_views import Purchase as Purchase
from bidwire_shared.protocol.messages import Fragmentation as Fragmentation
from bidwire_shared.protocol.owner_views import OwnerUsage as OwnerUsage, UserView as UserView
from bidwire_shared.protocol.streams import Route as Route
from bidwire_shared.protocol.node_views import (
    Amounts as Amounts,
    AutoscaleView as AutoscaleView,
    GpuHolder as GpuHolder,
    GpuView as GpuView,
    InstanceView as InstanceView,
    NodeUse as NodeUse,
    NodeView as NodeView,
    PoolView as PoolView,
    VolumeView as VolumeView,
    UsageView as UsageView,
)
from bidwire_shared.protocol.views import (
    AttemptUsage as AttemptUsage,
    AttemptView as AttemptView,
    Change as Change,
    CheckpointView as CheckpointView,
    GpuShare as GpuShare,
    JobStatus as JobStatus,
    JobSummary as JobSummary,
    ListedJob as ListedJob,
    MemberView as MemberView,
    MetricPoint as MetricPoint,
    Notification as Notification,
    Preemption as Preemption,
    Series as Series,
    TaskView as TaskView,
    UsePoint as UsePoint,
)
from bidwire_shared.protocol.admin_views import (
    AuditEntry as AuditEntry,
    Finding as Finding,
    JobStorage as JobStorage,
    OwnerStorage as OwnerStorage,
    SecretView as SecretView,
    Storage as Storage,
)
from bidwire_shared.protocol.auction_views import (
    BidEvent as BidEvent,
    Explanation as Explanation,
    NodeVerdict as NodeVerdict,
    StoppedTask as StoppedTask,
    VerdictGroup as VerdictGroup,
)
