"""The first two stages of the reward. The third is `math`, for the final answer."""


def called(solution_str, extra_info):
    """The calculator took a call."""
    return any(call["outcome"] == "ok" for call in extra_info["tool_calls"])


def computed(solution_str, ground_truth, extra_info):
    """The call was for the right sum."""
    return any(call["output"] == ground_truth for call in extra_info["tool_calls"])
