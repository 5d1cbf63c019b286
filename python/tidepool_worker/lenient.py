"""Values that can be read as they would be in TRL or verl, although Tidepool's rows are stored differently."""

from typing import Any, SupportsIndex, TypeAlias

from tidepool_worker.protocol import UserValue

# The keys that any row has at one place, each with the keys below it.
KeyTree: TypeAlias = dict[str, "KeyTree"]


class PaddedDict(dict[str, Any]):
    """Gives None for a key that only other rows have, as a table does. `get` still gives its default."""

    def __init__(self, items: dict[str, Any], known_keys: KeyTree) -> None:
        super().__init__(items)
        self.known_keys = known_keys

    def __missing__(self, key: str) -> None:
        if key not in self.known_keys:
            raise KeyError(key)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process cannot import this class.
        return dict, (dict(self),)


def padded(value: UserValue, keys: KeyTree) -> UserValue:
    """The value, with a `PaddedDict` for each dict in it that lacks some of `keys`."""
    if not isinstance(value, dict) or not keys:
        return value
    items = {key: padded(item, keys.get(key, {})) for key, item in value.items()}
    return items if keys.keys() <= items.keys() else PaddedDict(items, keys)


class TextWithMessages(str):
    """A string for which `text[0]["content"]` works too.

    A row with a string for its prompt and a system prompt from elsewhere is neither of TRL's two formats. Functions
    written for either get this, since one that expects a string would silently misread a list: `"7" in completion`.
    """

    messages: list[dict[str, Any]]

    def __new__(cls, text: str, messages: list[dict[str, Any]]) -> "TextWithMessages":
        self = super().__new__(cls, text)
        self.messages = messages
        return self

    def __getitem__(self, index: SupportsIndex | slice) -> str:
        if isinstance(index, int) and -len(self.messages) <= index < len(self.messages):
            return _CharacterWithMessage(str(self)[index:][:1], self.messages[index])
        return super().__getitem__(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _CharacterWithMessage(str):
    message: dict[str, Any]

    def __new__(cls, character: str, message: dict[str, Any]) -> "_CharacterWithMessage":
        self = super().__new__(cls, character)
        self.message = message
        return self

    def __getitem__(self, key: SupportsIndex | slice | str) -> UserValue:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: UserValue = None) -> UserValue:
        return self.message.get(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
