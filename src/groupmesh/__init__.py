"""Reinforcement learning for language models, as a mesh of gRPC services.

The public Python names are listed in docs/reference.md. Every other module is internal.
"""
