from collections import defaultdict

import pytest

_TABLE = defaultdict(dict)


@pytest.fixture
def cell():
    return lambda row, column, text: _TABLE[row].update({column: text})


def pytest_terminal_summary(terminalreporter):
    if _TABLE:
        columns = list(dict.fromkeys(column for row in _TABLE.values() for column in row))
        rows = ([name, *(row.get(c, "") for c in columns)] for name, row in _TABLE.items())
        for cells in (["Family", *columns], ["---"] * (1 + len(columns)), *rows):
            terminalreporter.write_line(f"| {' | '.join(cells)} |")
