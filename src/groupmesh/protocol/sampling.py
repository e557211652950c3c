"""What engines agree on, beyond the types of a request and a response."""

#: Stands for a probability of 0 among `top_logprobs`, as it does in vLLM.
IMPOSSIBLE = -9999.0
#: An engine may lack these.
FEATURES = frozenset({"top_k", "top_logprobs", "prompt_logprobs", "grammar"})
MAX_GRAMMAR_BYTES = 2**18
