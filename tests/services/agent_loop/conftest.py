import pytest

from tests.support.agents import Worker


@pytest.fixture
async def worker(serve, tmp_path, roomy):
    worker = Worker(serve, tmp_path, roomy)
    yield worker
    await worker.close()
