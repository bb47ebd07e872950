"""A user's module of constants."""

from dataclasses import dataclass


class Tile:
    pass


@dataclass(frozen=True)
class Item:
    name: str


WALL, FLOOR = Tile(), Tile()
NOTHING = object()
KINDS = {"lava": Tile(), "water": [Tile()]}
KEY = Item("key")
TREASURES = {Item("gold"), Item("ruby")}


def is_wall(tile):
    return tile is WALL
