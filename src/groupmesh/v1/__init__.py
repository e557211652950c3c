"""Stubs generated from proto/groupmesh/v1 by `make proto`."""
