"""The trainer: a host claims a run and starts its ranks under torchrun."""
