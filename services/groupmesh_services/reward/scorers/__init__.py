"""What runs inside a scoring process: the built-in scorers and users' functions."""
