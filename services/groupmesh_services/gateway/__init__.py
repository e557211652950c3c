"""Picks an engine for each request."""
