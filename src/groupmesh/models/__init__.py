"""Models as the engine, the agent loop and the trainer all need to see them."""
