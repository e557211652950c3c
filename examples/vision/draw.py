"""Draws this example's pictures and writes its rows. Run it again to change the task."""

import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw

HERE = Path(__file__).parent
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "<image>How many dots are there, and what colour?"


def draw(count: int, colour: str, chance: random.Random) -> Image.Image:
    picture = Image.new("RGB", (96, 96), "white")
    for cell in chance.sample(range(9), count):
        x, y = (32 * part + chance.randint(2, 10) for part in divmod(cell, 3))
        ImageDraw.Draw(picture).ellipse((x, y, x + 20, y + 20), colour)
    return picture.quantize(2)


def write(name: str, rows: list[tuple[str, str]]) -> None:
    with (HERE / f"{name}.csv").open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerows([("question", "image", "answer"), *((QUESTION, *row) for row in rows)])


def main() -> None:
    chance = random.Random(0)
    (HERE / "pictures").mkdir(exist_ok=True)
    for name in ("train", "test"):
        rows = []
        for count in (1, 2, 3, 4):
            for colour in COLOURS:
                file = f"pictures/{name}-{len(rows):02}.png"
                draw(count, colour, chance).save(HERE / file, optimize=True)
                rows.append((file, f"{count} {colour}"))
        write(name, rows)
    # The held-out answers again, with their pictures in a random order.
    files = chance.sample([file for file, _ in rows], len(rows))
    write("shuffled", [(file, answer) for file, (_, answer) in zip(files, rows, strict=True)])


if __name__ == "__main__":
    main()
