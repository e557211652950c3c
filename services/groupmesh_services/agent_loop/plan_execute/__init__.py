"""The agent that plans, executes and reflects. See docs/plan-execute.md."""
