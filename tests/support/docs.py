"""The code that the docs show."""

import re

from tests.support.builders import ROOT


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
