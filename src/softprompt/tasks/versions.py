"""What differs between the versions of rendering.

A learned prompt only works on the tokens that it was trained with. So a task keeps, for good, the
rules of the release that made it, even where later rules are better.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RenderingRules:
    """The choices in which two versions differ."""

    follows_assistant_turn: bool
    """The answer stands where the chat template writes it, not just after the generation prompt."""
    keeps_indent: bool
    """An answer's first line keeps its indent."""
    sets_token_types: bool
    """The second text of a pair has token type 1."""
    hides_own_answer: bool
    """No row is shown itself as a demonstration, in predicting as well as in training."""
    refuses_unknown_labels: bool
    """A label word that the tokenizer can't spell is an error, and not only a warning."""


CURRENT_VERSION = 2
RULES = {
    1: RenderingRules(False, False, False, False, False),
    2: RenderingRules(True, True, True, True, True),
}
