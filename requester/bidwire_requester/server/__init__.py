"""The shell around the state machine: NATS, leadership, and the serving of clients and nodes."""
