"""The `environment` agent, which plays a game of `reset` and `step`. See docs/environments.md."""
