"""What a member of a task across nodes is given, so that its programs find the other members."""
