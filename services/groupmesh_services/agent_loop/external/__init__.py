"""Agents outside the worker, which reach the model through the OpenAI-compatible endpoint."""
