"""`groupmesh import-verl`: from a shell script of Hydra overrides to a config."""
