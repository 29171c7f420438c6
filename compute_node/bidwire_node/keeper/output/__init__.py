"""Takes the tasks' output from their pipes to files."""
