import json
import shutil
import subprocess
import sys

import pytest

from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.models.spelling import Spelling
from tests.support.models import VOCABULARY


def test_tokens_read_as_in_training_and_transformers_is_not_imported(tiny):
    chat = ChatFormat(tiny())
    ids = [*chat.encode([{"role": "user", "content": "Grüße , 世界 ."}]), VOCABULARY - 1]
    for special in (False, True):
        assert Spelling(tiny()).decode(ids, special=special) == chat.decode(ids, special=special)
    code = (
        "import pathlib, sys; from groupmesh.models.spelling import Spelling\n"
        f"assert Spelling(pathlib.Path(sys.argv[1])).decode({ids})\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tiny()], check=True)


def test_a_token_that_only_the_tokenizers_config_adds_is_shown(tiny, tmp_path):
    path = shutil.copytree(tiny(), tmp_path / "model") / "tokenizer_config.json"
    added = {"added_tokens_decoder": {"260": {"content": "<late>", "special": True}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | added))
    ids = ChatFormat(path.parent).encode_text("a<late>")
    assert len(ids) == 2 and Spelling(path.parent).decode(ids, special=True) == "a<late>"


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match="no usable tokenizer"):
        Spelling(tmp_path)
