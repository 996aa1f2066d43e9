"""The random choices of one problem. They rest on `random.random` alone, whose values no Python release changes."""

from collections.abc import Sequence
from random import Random
from typing import TypeVar

Option = TypeVar("Option")


class Dice:
    def __init__(self, family: str, seed: int, index: int) -> None:
        self._sweep, self._index = f"{family} {seed}", index
        self._random = Random(f"{self._sweep} {index}").random
        self.tries = 0

    def deal(self, deck: str, options: Sequence[Option]) -> Option:
        """A family's problems use up the options before any comes again. Asking again gives the same one."""
        round_number, place = divmod(self._index, len(options))
        shuffle = Random(f"{self._sweep} {deck} {round_number}").random
        return sorted(options, key=lambda _: shuffle())[place]

    def pick(self, options: Sequence[Option]) -> Option:
        return options[int(self._random() * len(options))]

    def size(self, least: int, most: int) -> int:
        """Every doubling is as likely as any other."""
        return min(most, int(least * ((most + 1) / least) ** self._random()))

    def round_size(self, least: int, most: int, multiple: int) -> int:
        return -(-self.size(least, most) // multiple) * multiple
