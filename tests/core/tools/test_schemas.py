import pytest

from groupmesh.errors import UserError
from groupmesh.tools.schemas import validator_of
from groupmesh.tools.tool import ToolSpec


def with_pattern(pattern, **more):
    return validator_of(ToolSpec("t", "", {"properties": {"name": {"pattern": pattern}}} | more))


@pytest.mark.parametrize("more", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
@pytest.mark.parametrize("pattern", [r"^\p{L}+$", r"^(?<word>\D+)$"])
def test_javascripts_patterns_are_read_and_enforced(pattern, more):
    validator = with_pattern(pattern, **more)
    assert validator.is_valid({"name": "Zoë"}) and validator.is_valid({"name": 7})
    assert not validator.is_valid({"name": "R2"})


def test_a_broken_pattern_names_its_tool():
    with pytest.raises(UserError, match="the schema of t"):
        with_pattern("[")
