"""Functions with each kind of type hint and docstring that transformers can describe as a tool."""

import enum
from typing import Annotated, Any, Literal, TypedDict


class Unit(enum.Enum):
    METRE = "m"
    MILE = "mi"


class Place(TypedDict):
    city: str


def now() -> str:
    """Tells the time."""
    return "6:00"


def order(drink: str, size: int = 1, note: str | None = None) -> dict[str, float]:
    """Orders a drink.

    It is brought to the table.

    Args:
        drink: What to  drink (choices: [" tea", "coffee"])
        size (int): The size,
            default: the smallest. (Choices: [1, 2])

        note:
            Anything else.

    Returns:
        The price of each item,
        in euros.

    Raises:
        ValueError: If there is none left.
    """
    return {drink: size}


def route(start: tuple[float, float], stops: list[tuple[str, int]], tolls: dict[str, list[int]], unit: Unit) -> None:
    """Plans a route.

    Args:
        start: Where it starts.
        stops: Each stop, and its minutes.
        tolls: The tolls of each road.
        unit: The unit of length.

    Example:
        start: (0, 0)
    """


def search(
    key: str | int,
    keys: list[str] | str | None,
    *,
    mode: Literal["all", 1, None] = "all",
    extra: dict[str, Any] | None = None,
    limit: Annotated[float | int | None, "at most"] = None,
) -> list[Place]:
    """Searches.

    Examples:
        search(1, None)

    Args:
        key: A key.
        keys: More keys.
        mode: How many to find.
        extra: Anything else.
        limit: A limit.

    Returns:
        A type that has no schema.
    """
    return []


TOOLS = [now, order, route, search]
