"""A task's files: its inputs before it runs, and its outputs after."""
