"""The services of the mesh, one folder each. Start one with `python -m`."""
