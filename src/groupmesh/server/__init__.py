"""What every server does: listening, tokens, statuses, metrics and fair shares."""
