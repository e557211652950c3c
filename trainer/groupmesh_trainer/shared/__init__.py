"""The shared trainer, which serves many adapters of one base model, and a run's side of it."""
