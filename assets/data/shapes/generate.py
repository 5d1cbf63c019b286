"""Draws the pictures of the `shapes` recipe, and writes its rows beside this file. It needs Pillow.

Every row asks the same question, and every answer is equally common. So a model that cannot see is right one time in
six.
"""

import base64
import io
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many circles are there?"
COUNTS = range(1, 7)
MOST_SQUARES = 3
ROWS_BY_SPLIT = {"train": 360, "eval": 120}
CELL = 32
CELLS_PER_SIDE = 4
# The first colour is the background.
PALETTE = [(255, 255, 255), (220, 40, 40), (40, 150, 60), (40, 80, 220), (240, 160, 20), (140, 60, 180)]


def draw(num_circles: int, generator: random.Random) -> Image.Image:
    """Circles and some squares, each in a cell of its own so that none hides another."""
    picture = Image.new("P", (CELL * CELLS_PER_SIDE, CELL * CELLS_PER_SIDE))
    picture.putpalette([value for colour in PALETTE for value in colour])
    pen = ImageDraw.Draw(picture)
    shapes = [pen.ellipse] * num_circles + [pen.rectangle] * generator.randint(0, MOST_SQUARES)
    for shape, cell in zip(shapes, generator.sample(range(CELLS_PER_SIDE**2), len(shapes)), strict=True):
        side = generator.randint(16, 24)
        left = cell % CELLS_PER_SIDE * CELL + generator.randint(2, CELL - side - 2)
        top = cell // CELLS_PER_SIDE * CELL + generator.randint(2, CELL - side - 2)
        shape((left, top, left + side, top + side), fill=generator.randrange(1, len(PALETTE)))
    return picture


def as_data_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG", optimize=True)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def main() -> None:
    for split, num_rows in ROWS_BY_SPLIT.items():
        generator = random.Random(split)
        lines = []
        for index in range(num_rows):
            count = COUNTS[index % len(COUNTS)]
            row = {"prompt": QUESTION, "answer": str(count), "image": as_data_url(draw(count, generator))}
            lines.append(json.dumps(row) + "\n")
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
