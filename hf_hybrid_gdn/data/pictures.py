"""Draws pictures for calibration: shapes, bar charts and lines of text."""

import random
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_COLOURS = ("red", "blue", "green", "orange", "purple", "brown", "black", "gray", "pink", "gold")
# A narrow picture makes few tiles, so a prompt has room for several.
_LONG_SIDE, _SHORT_SIDE = 896, 224


def _shapes(pen: ImageDraw.ImageDraw, width: int, height: int, words: Sequence[str], rng: random.Random) -> None:
    for _ in range(rng.randint(2, 7)):
        radius = rng.randint(20, min(width, height) // 3)
        centre = rng.randint(radius, width - radius), rng.randint(radius, height - radius)
        corners = rng.choice((3, 4, 6, 64))
        pen.regular_polygon((*centre, radius), corners, rng.randrange(90), fill=rng.choice(_COLOURS))


def _bars(pen: ImageDraw.ImageDraw, width: int, height: int, words: Sequence[str], rng: random.Random) -> None:
    font, count = ImageFont.load_default(20), max(width // 110, 2)
    for left in range(10, count * 110, 110):
        value = rng.randint(5, 99)
        top = (height - 60) * (100 - value) // 100 + 30
        pen.rectangle((left, top, left + 80, height - 30), fill=rng.choice(_COLOURS))
        pen.text((left, top - 24), str(value), "black", font)
        pen.text((left, height - 26), rng.choice(words)[:9], "black", font)


def _lines(pen: ImageDraw.ImageDraw, width: int, height: int, words: Sequence[str], rng: random.Random) -> None:
    size = rng.randint(22, 48)
    font, start = ImageFont.load_default(size), rng.randrange(len(words))
    remaining = [*words[start:], *words[:start]][:200]
    for top in range(8, height - size, size + 8):
        line = ""
        while remaining and (not line or pen.textlength(f"{line} {remaining[0]}", font) < width - 16):
            line = f"{line} {remaining.pop(0)}"
        pen.text((4, top), line, "black", font)


def draw_picture(words: Sequence[str], rng: random.Random) -> Image.Image:
    """`words` are running text, for the lines and the labels."""
    size = (_LONG_SIDE, _SHORT_SIDE) if rng.random() < 0.75 else (_SHORT_SIDE, _LONG_SIDE)
    picture = Image.new("RGB", size, tuple(rng.randint(215, 255) for _ in range(3)))
    rng.choice((_shapes, _bars, _lines, _lines))(ImageDraw.Draw(picture), *size, words, rng)
    return picture
