"""Saves a task's checkpoint folder while it runs and when it ends, and restores it for the next attempt.

`watcher` takes a local snapshot whenever `rest` finds the folder whole, and `saver` sends the newest at each
interval. The journal alone says which save is current, so a stored one counts only once it has been reported.
"""
