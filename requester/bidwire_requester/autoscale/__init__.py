"""Pools that grow for waiting work and shrink when they are idle."""
