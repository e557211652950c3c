"""`groupmesh ui`."""
