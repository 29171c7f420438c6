"""Replays a trace of jobs on a described cluster, through the requester's own state machine."""
