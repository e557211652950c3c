"""A project with a row of each kind: an image, several, a video, a tool's image, and text."""

from tests.support.builders import write_lines
from tests.support.commands import Project
from tests.support.vision import film, noise

CODE = '''
from PIL import Image
from groupmesh.agents import AgentLoop, register

def look() -> Image.Image:
    """Takes a picture."""
    return Image.radial_gradient("L").resize((84, 56))

@register("looks")
class Looks(AgentLoop):
    async def run(self, episode):
        async with episode.tools() as tools:
            reply = await episode.chat()
            seen = await tools.call("look", {})
            episode.messages += [reply.message, {"role": "tool", "content": seen.output}]
            await episode.chat()
'''


def pictured_project(folder, model):
    rollout = {"agents": "code.py", "agent": "single_turn", "prompts_per_step": 6}
    rollout |= {"turn_length": 12, "response_length": 100}
    project = Project(
        folder,
        model,
        rollout=rollout,
        tools="code.py:look",
        trainer__steps=2,
        vision__max_pixels=10_000,
    )
    (folder / "code.py").write_text(CODE)
    (folder / "pictures").mkdir()
    for name, side in (("a", 56), ("b", 84), ("large", 1300)):
        noise(side, side, side).save(folder / f"pictures/{name}.png", compress_level=0)
    (folder / "clip.mp4").write_bytes(film([noise(n) for n in range(20)]))
    rows = {
        "one": {"prompt": "<image>What?", "images": ["pictures/a.png"]},
        "several": {
            "prompt": "<image> or <image>?",
            "images": ["pictures/a.png", "pictures/b.png"],
        },
        "large": {"prompt": "What?", "image": "pictures/large.png"},
        "video": {"prompt": "<video>What?", "videos": ["clip.mp4"]},
        "tool": {"prompt": "Look", "agent_name": "looks"},
        "text": {"prompt": "Say a word"},
    }
    write_lines(folder / "train.jsonl", [{"id": name, **row} for name, row in rows.items()])
    return project
