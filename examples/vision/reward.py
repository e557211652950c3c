"""Half a point for the number and half for the colour. Naming several earns nothing."""

import re

NUMBERS = {"one": "1", "two": "2", "three": "3", "four": "4", "five": "5", "six": "6"}
COLOURS = {"red", "green", "blue", "orange", "purple", "black", "yellow", "pink", "brown"}


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    words = {NUMBERS.get(word, word) for word in re.findall(r"\w+", solution_str.lower())}
    count, colour = ground_truth.split()
    counted = {word for word in words if word.isdigit()} == {count}
    return (counted + (words & COLOURS == {colour})) / 2
