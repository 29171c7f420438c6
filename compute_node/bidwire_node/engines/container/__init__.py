"""The container engine, on Podman or Docker."""

from bidwire_node.engines.container.runner import Runner

__all__ = ["Runner"]
