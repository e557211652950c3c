"""Agents outside the worker, which reach the model through the gateway's HTTP endpoint."""
