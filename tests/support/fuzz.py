"""What the tool-call fuzzers build their texts from."""

PIECES = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<function=f>", "</function>"),
    *("<parameter=a>", "</parameter>", "<function=", "<parameter=", '{"name":', '"arguments":'),
    *('{"name": "f", "arguments": {}}', '"parameters":', '"f"', "1", "é", "\n", " ", ","),
    *('"', "\\", '\\"', "{", "}", "[", "]", "<", ">"),
]
