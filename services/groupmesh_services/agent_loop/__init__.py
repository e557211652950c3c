"""Claims slots and runs their episodes."""
