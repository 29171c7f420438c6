"""What the requester, the nodes and the clients say to each other, and on which subjects."""
