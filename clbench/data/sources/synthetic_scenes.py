"""Synthetic scenes of two objects with different shapes on a grid, and captions that describe them."""

from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np

from clbench.data.wild.caption_generator import CaptionVocabulary

CELL_SIZE = 16
GRID_SIZE = 3
IMAGE_SIZE = CELL_SIZE * GRID_SIZE

COLORS = {
    "red": (230, 40, 40),
    "green": (40, 200, 60),
    "blue": (60, 90, 250),
    "yellow": (240, 220, 40),
    "purple": (190, 60, 220),
    "white": (240, 240, 240),
}
RADII = {"small": 4.5, "large": 7.0}
SHAPES = ("circle", "square", "triangle", "cross")
#: The words of each concept. The first four are attributes of one object; the last relates two.
CONCEPTS = {
    "state": ("hollow", "solid"),
    "size": tuple(RADII),
    "pattern": ("plain", "striped", "checked"),
    "color": tuple(COLORS),
    "spatial": ("left of", "right of", "above", "below"),
}
ATTRIBUTES = ("state", "size", "pattern", "color")
VOCABULARY = CaptionVocabulary(
    nouns=SHAPES,
    attributes=tuple(word for concept in ATTRIBUTES for word in CONCEPTS[concept]),
    relations=CONCEPTS["spatial"],
)
#: The words with which `tiny` was pretrained on the same concepts.
SYNONYMS = {
    "hollow": "pierced",
    "solid": "whole",
    "small": "little",
    "large": "big",
    "plain": "smooth",
    "striped": "banded",
    "checked": "speckled",
    "red": "crimson",
    "green": "emerald",
    "blue": "azure",
    "yellow": "golden",
    "purple": "violet",
    "white": "ivory",
    "left of": "before",
    "right of": "after",
    "above": "over",
    "below": "beneath",
}
#: The (row, column) offset from the subject of a relation to its object.
_RELATION_OFFSETS = {"left of": (0, 1), "right of": (0, -1), "above": (1, 0), "below": (-1, 0)}
_INVERSE_RELATIONS = {"left of": "right of", "right of": "left of", "above": "below", "below": "above"}


class SceneObject(NamedTuple):
    """An object's shape, its value for each concept, and the top left pixel of its sprite."""

    shape: str
    state: str
    size: str
    pattern: str
    color: str
    spatial: str  # its position relative to the other object
    top: int
    left: int


Scene = tuple[SceneObject, SceneObject]


class SceneGenerator:
    """Renders pairwise distinct images into `arrays`, so that no image leaks between splits or into a wild set."""

    def __init__(self, name_prefix: str, seed: int | str) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.rng = Random(seed)
        self._name_prefix = name_prefix
        self._rendered_bytes: set[bytes] = set()

    def generate_scene(self, **overrides: str) -> tuple[str, Scene]:
        """Returns the name and the scene of a new image. `overrides` set fields of the first object."""
        while True:
            first, second = sample_scene(self.rng)
            first = first._replace(**overrides)  # type: ignore[arg-type]
            pixels = render_scene((first, second))
            if first.shape != second.shape and pixels.tobytes() not in self._rendered_bytes:
                break
        self._rendered_bytes.add(pixels.tobytes())
        name = f"{self._name_prefix}-{len(self.arrays)}"
        self.arrays[name] = pixels
        return name, (first, second)


def sample_scene(rng: Random) -> Scene:
    """Samples two objects in adjacent cells. Concepts are independent of shapes, so captions alone predict nothing."""
    relation = rng.choice(CONCEPTS["spatial"])
    row_offset, column_offset = _RELATION_OFFSETS[relation]
    row = rng.choice(_get_valid_indices(row_offset))
    column = rng.choice(_get_valid_indices(column_offset))
    first, second = rng.sample(SHAPES, 2)
    return (
        _sample_object(rng, first, relation, row, column),
        _sample_object(rng, second, _INVERSE_RELATIONS[relation], row + row_offset, column + column_offset),
    )


def _get_valid_indices(offset: int) -> list[int]:
    """Returns the row or column indices from which `offset` stays within the grid."""
    return [index for index in range(GRID_SIZE) if index + offset in range(GRID_SIZE)]


def _sample_object(rng: Random, shape: str, relation: str, row: int, column: int) -> SceneObject:
    state, size, pattern, color = (rng.choice(CONCEPTS[attribute]) for attribute in ATTRIBUTES)
    top = row * CELL_SIZE + rng.randrange(2)
    left = column * CELL_SIZE + rng.randrange(2)
    return SceneObject(shape, state, size, pattern, color, relation, top, left)


def sample_word_pair(scene: Scene, concept: str, rng: Random) -> tuple[str, str]:
    """Returns the first object's true value for `concept`, and a random false one."""
    true_word = getattr(scene[0], concept)
    return true_word, rng.choice([word for word in CONCEPTS[concept] if word != true_word])


def format_caption(scene: Scene, concept: str, word: str) -> str:
    """Returns a caption that applies `word` to the scene's first object."""
    first, second = scene
    if concept == "spatial":
        return f"{first.shape} {word} {second.shape}"
    return f"{word} {first.shape}"


def render_scene(scene: Scene) -> np.ndarray:
    """Returns a uint8 array of shape (IMAGE_SIZE, IMAGE_SIZE, 3)."""
    pixels = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    for shape, state, size, pattern, color, _, top, left in scene:
        sprite = _render_sprite(shape, state, size, pattern, color)
        pixels[top : top + len(sprite), left : left + len(sprite)] = sprite
    return pixels


@cache
def _render_sprite(shape: str, state: str, size: str, pattern: str, color: str) -> np.ndarray:
    """Returns a uint8 array of shape (CELL_SIZE - 1, CELL_SIZE - 1, 3)."""
    radius = RADII[size]
    rows, columns = np.mgrid[: CELL_SIZE - 1, : CELL_SIZE - 1]
    center = (CELL_SIZE - 2) / 2
    y = rows - center
    x = columns - center
    in_square = np.maximum(abs(x), abs(y)) <= radius
    mask = {
        "circle": np.hypot(x, y) <= radius,
        "square": in_square,
        "triangle": in_square & (2 * abs(x) <= y + radius),
        "cross": in_square & (np.minimum(abs(x), abs(y)) <= radius / 3),
    }[shape]
    if state == "hollow":
        mask = mask & (np.maximum(abs(x), abs(y)) > 1)
    shaded = {"plain": np.zeros_like(rows), "striped": rows % 2, "checked": (rows + columns) % 2}[pattern]
    brightness = mask * (1 - 0.6 * shaded)
    return (brightness[..., None] * COLORS[color]).astype(np.uint8)
