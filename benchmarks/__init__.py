"""Speed, memory and learning figures. docs/benchmarks.md has the method and the results."""
