"""The built-in torch engine, for machines without vLLM."""
