"""The journal: who leads, fenced appends, snapshots and replay."""
