"""The guard that needs no namespace: the supervisor answers the command's calls on files."""
