"""Tokenise text in which only the template can spell a special token."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from softprompt.errors import SoftpromptError
from softprompt.tasks.example import TokenIds

SOFT = -1


class Vocabulary:
    """A private copy of a tokenizer that reads special tokens only under secret aliases.

    A template's text goes through `literal`, which swaps in the aliases, and a row's text does
    not. So a whole filled string is still tokenised in one piece, and the user's tokenizer,
    which other threads may hold, is never changed.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise SoftpromptError(
                f"Expected a tokenizer backed by the `tokenizers` library, but found "
                f"{type(tokenizer).__name__}. Load it with AutoTokenizer."
            )
        self.tokenizer = tokenizer
        source: Tokenizer = tokenizer.backend_tokenizer
        special = {i: t for i, t in source.get_added_tokens_decoder().items() if t.special}
        self.special = frozenset(special)
        self._secret = secrets.token_hex(8)
        self._private = self._copy(source, {token.content for token in special.values()})
        self._ids: dict[int | None, int] = {}
        self._aliases = {token.content: self._alias(i, token) for i, token in special.items()}
        spellings = sorted(self._aliases, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self.soft = self._alias(SOFT, AddedToken(""))

        self.sentinels = [i for i in (self._sentinel(0), self._sentinel(1)) if i is not None]
        self.mask_id: int | None = next(iter(self.sentinels), tokenizer.mask_token_id)
        self.mask = ""
        if self.mask_id is not None:
            self.mask = self._alias(self.mask_id, special.get(self.mask_id, AddedToken("")))
        # GPT-2 calls its end token "unknown", though it can spell anything.
        self.unknown = (
            tokenizer.unk_token_id if tokenizer.unk_token != tokenizer.eos_token else None
        )

        framed = self._private.encode("a")
        content = [i for i, added in enumerate(framed.special_tokens_mask) if not added] or [0]
        self.leading_ids: TokenIds = tuple(framed.ids[: content[0]])
        self.trailing_ids: TokenIds = tuple(framed.ids[content[-1] + 1 :])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._private.encode_special_tokens = True  # A tokenizer's copy forgets this.

    def literal(self, text: str) -> str:
        """Mark text as the template's own, so that its special tokens count."""
        return self._spelling.sub(lambda match: self._aliases[match[0]], text)

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        """Ids without the tokens that the tokenizer adds around them, `head` and `tail`."""
        real, encoded = self._ids.get, []
        # An `Encoding` takes many times the memory of its ids, so hold few at once.
        for start in range(0, len(texts), 1024):
            some = texts[start : start + 1024]
            for encoding in self._private.encode_batch_fast(some, add_special_tokens=False):
                ids = encoding.ids
                encoded.append(tuple(map(real, ids, ids)))
        return encoded

    def encode_answers(self, texts: Sequence[str], after_newline: bool = False) -> list[TokenIds]:
        """Ids of answers as they read in running text: after a space, or at a line's start."""
        # Alone, an answer would get whatever a tokenizer puts at the start of a string.
        before, gap = ("a\n", "") if after_newline else ("a", " ")
        context, *wholes = self.encode([before, *(before + gap + text for text in texts)])
        return [whole[common_length(context, whole) :] for whole in wholes]

    def token_ends(self, text: str) -> list[int]:
        """The character at which each token of a text ends."""
        return [end for _, end in self._private.encode(text, add_special_tokens=False).offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)

    def _copy(self, source: Tokenizer, spellings: set[str]) -> Tokenizer:
        state = json.loads(source.to_str())
        model = state["model"]
        # These two find a special token in their own vocabulary, whatever they are told.
        if model["type"] == "Unigram":
            for entry in model["vocab"]:
                if entry[0].lstrip("▁") in spellings:
                    entry[0] += self._secret
        elif model["type"] == "WordLevel":
            for spelling in spellings & model["vocab"].keys() - {model["unk_token"]}:
                model["vocab"][spelling + self._secret] = model["vocab"].pop(spelling)
        # Hidden tokens would be given fresh ids, and push the other added tokens along.
        if model["type"] in ("Unigram", "WordLevel"):
            for token in state["added_tokens"]:
                if token["special"] and token["content"] != model.get("unk_token"):
                    token["content"] += self._secret
        private = Tokenizer.from_str(json.dumps({**state, "padding": None, "truncation": None}))
        private.encode_special_tokens = True
        return private

    def _alias(self, real: int, like: AddedToken) -> str:
        alias = f"\ue000{self._secret}{real}\ue001"
        token = AddedToken(alias, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False)
        self._private.add_tokens([token])
        self._ids[self._private.token_to_id(alias)] = real
        return alias

    def _sentinel(self, number: int) -> int | None:
        # mT5 was trained with the first spelling, and T5 has only the second.
        spellings = (f"▁<extra_id_{number}>", f"<extra_id_{number}>")
        ids = map(self.tokenizer.backend_tokenizer.token_to_id, spellings)
        return next((i for i in ids if i is not None), None)


def common_length(first: TokenIds, second: TokenIds) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
