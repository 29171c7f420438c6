"""The environment for a child that must not inherit this process's way into the cluster."""

import os


def without_cluster_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name == "BIDWIRE_HOME" or not name.startswith("BIDWIRE_")
    }
