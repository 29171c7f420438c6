"""What each daemon needs of its process and its machine."""
