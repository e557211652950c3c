"""An engine process: the built-in engine, vLLM or a user's class, behind one contract."""
