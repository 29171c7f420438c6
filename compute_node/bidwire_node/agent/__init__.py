"""The agent: its state machine, and the I/O around it."""
