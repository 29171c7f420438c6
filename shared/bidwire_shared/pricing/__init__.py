"""What a task costs on a node. The requester estimates with the same code that the nodes bid with."""
