"""The labels, annotations and pod conditions that the operator reads and writes."""

from rollfleet.wire.status import POOL_LABEL, REVISION_LABEL

FLEET = "rollfleet.dev/fleet"
ROLE = "rollfleet.dev/role"
POOL = POOL_LABEL
# A digest of the settings that an engine pod was made with. Pods with an old one are replaced one at a time.
REVISION = REVISION_LABEL
# A digest of what all nodes of one Ray cluster must share. Pods with an old one are replaced together.
EPOCH = "rollfleet.dev/epoch"

HEAD, ENGINE, GATEWAY, RECEIVER = "head", "engine", "gateway", "receiver"

# On a RolloutCluster: "true" stops the operator from changing anything.
PAUSED = "rollfleet.dev/paused"
# On a pod: when the operator chose it to be drained and removed.
LEAVING = "rollfleet.dev/leaving-since"
# On the gateway's pod: a digest of the settings that it reads only when it starts.
STARTED_WITH = "rollfleet.dev/started-with"
# On each object: a digest of what the operator last applied.
APPLIED = "rollfleet.dev/applied"

# A readiness gate, so that disruption budgets count engines that serve rather than containers that run.
SERVING = "rollfleet.dev/serving"

RAY_GROUP = "ray.io/group"
RAY_REPLICA = "ray.io/worker-group-replica-name"
KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
