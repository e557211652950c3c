import json
import shutil

import pytest

from tests.support.agents import Worker


@pytest.fixture(scope="session")
def roomy(tiny, tmp_path_factory):
    """A byte tokenizer needs a long context for a few tools."""
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("roomy") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 10_000}))
    return folder


@pytest.fixture
async def worker(serve, tmp_path, roomy):
    worker = Worker(serve, tmp_path, roomy)
    yield worker
    await worker.close()
