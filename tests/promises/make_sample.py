"""`python -m tests.promises.make_sample` writes the sample of a new format. Old ones never change.

It is a run that was killed after its checkpoint of step 2, with later groups waiting in Redis.
"""

import base64
import json
import shutil
from pathlib import Path

import psutil
import redis
from PIL import Image

from groupmesh.config.vision import Vision
from groupmesh.formats.storage import FORMAT
from groupmesh.media.store import MediaStore
from tests.support.commands import Project, wait_for
from tests.support.models import make_model
from tests.support.redis_servers import RedisServer

FOLDER = Path("/tmp/groupmesh-sample")
# It scores two steps, and then only waits.
REWARD = """
import pathlib, time
def compute_score(completions, trainer_state, **unused):
    while trainer_state.global_step >= 2 and not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(1)
    return [sum(c.islower() for c in text) / 12 for text in completions]
"""
SETTINGS = {"steps": 4, "checkpoint_every": 2, "lora": {"rank": 1, "targets": "v_proj"}}


def project_in(folder, model):
    project = Project(
        folder, model, trainer=SETTINGS, rollout__group_size=2, rollout__prompts_per_step=2
    )
    (folder / "reward.py").write_text(REWARD)
    return project


def add_media(store):
    """A red image, and a video of a red frame and a blue one."""
    red, blue = (Image.new("RGB", (6, 4), colour) for colour in ("red", "blue"))
    return store.add_image(red), store.add_video([red, blue], Vision())


def main(folder):
    project = project_in(folder, make_model(folder / "model"))
    process = project.start()
    log = project.run / "logs/agent_loop.log"
    wait_for(lambda: log.exists() and log.read_text().count("accepted") == 6)
    wait_for(lambda: list(project.run.glob("checkpoints/2-*/manifest.json")))
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    psutil.wait_procs(children, 5)

    server = RedisServer(folder, project.run / "redis")
    server.start()
    client, commands = redis.Redis.from_url(server.url), []
    for key in sorted(key for key in client.scan_iter() if not key.endswith(b":logs")):
        match client.type(key):
            case b"hash":
                command = [b"HSET", key, *(x for pair in client.hgetall(key).items() for x in pair)]
            case b"zset":
                scored = client.zrange(key, 0, -1, withscores=True)
                command = [b"ZADD", key, *(x for name, n in scored for x in (b"%d" % n, name))]
            case _:
                command = [b"SADD", key, *client.smembers(key)]
        if not key.endswith(b":rendezvous"):  # torch's own, and gone with each attempt.
            commands.append(command)
    server.kill()

    sample = Path(__file__).with_name(f"format-{FORMAT}")
    unwanted = shutil.ignore_patterns("redis", "logs", "mesh.json", ".lock")
    shutil.copytree(project.run, sample / "run", ignore=unwanted)
    shutil.rmtree(sample / "run/weights")
    add_media(MediaStore(sample / "run/media"))
    with (sample / "redis.jsonl").open("w") as file:
        for command in commands:
            print(json.dumps([base64.b64encode(part).decode() for part in command]), file=file)


if __name__ == "__main__":
    # Stored files hold this path, some under a digest, so it is one that says nothing of a machine.
    FOLDER.mkdir()
    try:
        main(FOLDER)
    finally:
        shutil.rmtree(FOLDER)
