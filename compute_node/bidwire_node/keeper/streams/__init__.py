"""Lets the agent into running tasks: the calls on the streams' socket, and terminals and inputs."""
