"""Runs `up` or a node as a systemd service: its unit, the calls to systemd, and the handover."""
