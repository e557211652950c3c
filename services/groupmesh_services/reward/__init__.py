"""Scores episodes from the queue and from the Score stream, in micro-batches."""
