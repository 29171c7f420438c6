"""The node's end of the streams that clients open to its tasks."""
