"""Ships the tasks' output to the cluster."""
