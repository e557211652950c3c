"""A whole mesh on this machine, and the commands that run on one."""
