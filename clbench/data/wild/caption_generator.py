"""Generates synthetic captions for wild images."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CaptionVocabulary:
    """The vocabulary of generated captions, such as "wet dog" and "dog under table"."""

    nouns: tuple[str, ...]
    attributes: tuple[str, ...]
    relations: tuple[str, ...]

    def sample_caption_pair(self, rng: np.random.Generator, grammatical: bool = True) -> tuple[str, str]:
        """Returns two captions that differ in one attribute or relation. Without `grammatical`, words are shuffled."""
        subject, target = _sample_pair(self.nouns, rng)
        is_relation = rng.integers(len(self.attributes) + len(self.relations)) < len(self.relations)
        if is_relation:
            captions = [f"{subject} {relation} {target}" for relation in _sample_pair(self.relations, rng)]
        else:
            captions = [f"{attribute} {subject}" for attribute in _sample_pair(self.attributes, rng)]
        if not grammatical:
            captions = [" ".join(rng.permutation(caption.split())) for caption in captions]
        return captions[0], captions[1]


def _sample_pair(words: tuple[str, ...], rng: np.random.Generator) -> list[str]:
    return [words[index] for index in rng.choice(len(words), 2, replace=False)]


def _split_phrases(text: str) -> tuple[str, ...]:
    return tuple(phrase.strip() for phrase in text.split(","))


PHOTO_VOCABULARY = CaptionVocabulary(
    nouns=_split_phrases("""
        man, woman, child, person, hand, hair, shirt, hat, jacket, shoe, dog, cat, horse, cow, sheep, bird,
        elephant, giraffe, zebra, bear, tree, grass, leaf, flower, sky, cloud, water, snow, rock, field, road,
        building, window, door, wall, floor, roof, fence, sign, pole, car, bus, train, truck, boat, plane, bike,
        table, chair, bed, bench, lamp, plate, bowl, cup, bottle, pizza, cake, bag, box, book, clock, ball, kite
    """),
    attributes=_split_phrases("""
        open, closed, wet, dry, clean, dirty, empty, full, old, new, broken, folded, bare, calm,
        standing, sitting, walking, running, flying, sleeping, eating, playing, smiling, parked, jumping,
        small, large, tall, short, long, wide, narrow, thick, thin, tiny, huge,
        wooden, metal, plastic, glass, stone, brick, leather, paper, concrete, cloth,
        red, green, blue, yellow, orange, purple, pink, brown, black, white, gray, silver
    """),
    relations=_split_phrases("""
        on, in, under, above, below, behind, near, beside, inside, next to, in front of, on top of,
        holding, wearing, riding, carrying, watching, pulling, touching, covering, sitting on, standing on,
        lying on, hanging from, looking at, leaning against
    """),
)
