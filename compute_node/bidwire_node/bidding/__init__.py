"""A node's answer to an ask, and the checks that only the node can make."""
