"""Datasets: reading the files that users have, and the copy that a run trains on."""
