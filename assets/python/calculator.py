"""An environment whose public methods are tools. The model reads their names, type hints and docstrings."""


class Calculator:
    def reset(self, answer: object) -> None:
        """Starts an episode. Any of the row's columns can be asked for by name."""
        self.answer, self.has_found_answer = str(answer), False

    def add(self, a: int, b: int) -> int:
        """Adds two numbers."""
        self.has_found_answer |= str(a + b) == self.answer
        return a + b

    def get_reward(self) -> float:
        """Is added to the config's rewards when the episode ends."""
        return float(self.has_found_answer)
