"""The `code` scorer: the response's Python against the row's unit tests, in the sandbox."""

import re
import secrets
import time
from typing import Any

from groupmesh.config.rewards import CodeOptions
from groupmesh.sandbox import Sandbox
from groupmesh_services.reward.scorers.scorer import Scorer, after_thinking

_FENCED = re.compile(r"^```(?:python3?|py)?[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Success is a secret printed after the tests, so that exiting early with status 0 earns nothing.
_HARNESS = """
import sys, types, unittest
def main():
    secret, code, tests = eval(sys.stdin.read())
    module = sys.modules["solution"] = types.ModuleType("solution")
    scope, write = vars(module), sys.stdout.write
    exec(code, scope)
    before = dict(scope)
    exec(tests, scope)
    for name, value in list(scope.items()):
        if before.get(name) is value:
            continue
        if isinstance(value, types.FunctionType) and name.startswith("test"):
            value()
        elif isinstance(value, type) and issubclass(value, unittest.TestCase):
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(value)
            assert suite.run(unittest.TestResult()).wasSuccessful()
    write(secret)
main()
"""


def code(options: CodeOptions) -> Scorer:
    sandbox = Sandbox(options.memory_mb)

    def score(response: str, truth: Any) -> bool:
        text = after_thinking(response)
        program = [text, *_FENCED.findall(text)][-1]
        if isinstance(truth, dict) and truth.get("inputs") and "outputs" in truth:
            cases = list(zip(truth["inputs"], truth["outputs"], strict=True))
            deadline = time.monotonic() + options.seconds
            return all(
                (output := sandbox.run(program, given, deadline - time.monotonic())) is not None
                and output.split() == expected.split()
                for given, expected in cases
            )
        tests = "\n".join(truth) if isinstance(truth, list) else truth
        if not isinstance(tests, str) or not re.search(r"assert|raise", tests):
            raise ValueError("the ground truth should be tests that assert, or inputs and outputs")
        compile(tests, "the tests", "exec")  # A broken test is the row's fault, not the answer's.
        secret = secrets.token_hex(16)
        output = sandbox.run(_HARNESS, repr((secret, program, tests)), options.seconds)
        return output is not None and output.endswith(secret)

    return Scorer.of(score)
