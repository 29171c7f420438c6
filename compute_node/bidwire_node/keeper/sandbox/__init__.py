"""Confines the tasks of others than the cluster's owner, with Linux's namespaces."""
