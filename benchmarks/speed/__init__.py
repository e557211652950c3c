"""How fast a run is, beside its peers. docs/speed.md has the method and the figures."""
