"""What a run stores in its directory. docs/reference.md describes the formats."""
