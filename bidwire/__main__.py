"""Runs the command line as `python -m bidwire`."""

from bidwire.cli import main

main()
