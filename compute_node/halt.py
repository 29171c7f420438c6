"""`python -P -m compute_node.halt STATE_DIR [FOLDER]` kills the keeper and the tasks of a node, for good.

With a FOLDER, the node's unpublished outputs are then moved there.
"""

import sys
from pathlib import Path

from compute_node.keeper_link import stop_keeper
from compute_node.staging_area import rescue
from shared.errors import ClusterError

if __name__ == "__main__":
    try:
        stop_keeper(Path(sys.argv[1]))
        if sys.argv[2:]:
            rescue(Path(sys.argv[1]), Path(sys.argv[2]))
    except (ClusterError, OSError) as error:
        sys.exit(str(error))
