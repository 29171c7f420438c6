"""`python -P -m bidwire_node.agent.halt STATE_DIR [FOLDER]` kills a node's keeper and tasks, for good.

With a FOLDER, the node's unpublished outputs are then moved there.
"""

import sys
from pathlib import Path

from bidwire_node.keeper.link import stop_keeper
from bidwire_node.staging.area import rescue
from bidwire_shared.errors import ClusterError

if __name__ == "__main__":
    try:
        stop_keeper(Path(sys.argv[1]))
        if sys.argv[2:]:
            rescue(Path(sys.argv[1]), Path(sys.argv[2]))
    except (ClusterError, OSError) as error:
        sys.exit(str(error))
