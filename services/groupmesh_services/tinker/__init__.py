"""Tinker's HTTP API, on top of the shared trainer and the gateway."""
