"""Owns runs, queues and leases. All of its state is in Redis and in run directories."""
