"""What the requester, the nodes and the clients must agree on."""
