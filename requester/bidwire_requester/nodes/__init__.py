"""Each node's room, and the index of the nodes on offer."""
