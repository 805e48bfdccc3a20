"""Tokenise text in which only the template can spell a special token."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import AddedToken, Tokenizer

from softprompt.tasks.example import TokenIds

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SOFT = -1
"""The id that every learned token has until `Layout` numbers them."""
_TEXTS_PER_CALL = 1024
Offsets = Sequence[tuple[int, int]]
"""For each token, the characters of the original text at which it starts and ends."""


class AnswerContext(NamedTuple):
    """What an answer follows, which decides its first token."""

    preceding: str
    """Text that ends as the input does."""
    prefix: str
    """The space, if any, between that and the answer."""
    split_merged: bool = True
    """If the two would share a token, tokenise the answer apart."""


AFTER_WORD = AnswerContext("a", prefix=" ")
AFTER_NEWLINE = AnswerContext("a\n", prefix="")


class Vocabulary:
    """A private copy of a tokenizer that reads special tokens only under secret aliases.

    A template's text goes through `literal`, which swaps in the aliases, and a row's text does
    not. So a whole filled string is still tokenised in one piece, and the user's tokenizer,
    which other threads may hold, is never changed.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self.tokenizer = tokenizer
        source: Tokenizer = tokenizer.backend_tokenizer
        added = source.get_added_tokens_decoder()
        self._added_tokens = {token_id: token.content for token_id, token in added.items()}
        special = {token_id: token for token_id, token in added.items() if token.special}
        self.special = frozenset(special)

        self._secret = secrets.token_hex(8)
        self.marker = f"\ue000{self._secret}\ue001"
        """Text that no row or template holds, by which a field's place can be found."""
        self._private = self._copy_tokenizer(source, {token.content for token in special.values()})
        self._real_ids: dict[int | None, int] = {}
        """From each alias's id to that of the token it stands for."""
        self._aliases = {token.content: self._add_alias(i, token) for i, token in special.items()}
        spellings = sorted(self._aliases, key=len, reverse=True)
        never = "(?!)"
        self._special_pattern = re.compile("|".join(map(re.escape, spellings)) or never)
        self.soft = self._add_alias(SOFT, AddedToken(""))
        """The text that reads as one learned token."""

        self.sentinels = [i for i in (self._sentinel(0), self._sentinel(1)) if i is not None]
        """T5's `<extra_id_0>` and `<extra_id_1>`, if the tokenizer has them."""
        self.mask_id: int | None = self.sentinels[0] if self.sentinels else tokenizer.mask_token_id
        self.mask = ""
        """The text that reads as the mask."""
        if self.mask_id is not None:
            self.mask = self._add_alias(self.mask_id, special.get(self.mask_id, AddedToken("")))
        self.unknown: int | None = tokenizer.unk_token_id
        if tokenizer.unk_token == tokenizer.eos_token:
            self.unknown = None  # GPT-2 calls its end token "unknown", but can spell anything.

        encoding = self._private.encode("a")
        content = [i for i, flag in enumerate(encoding.special_tokens_mask) if not flag] or [0]
        self.leading_ids: TokenIds = tuple(encoding.ids[: content[0]])
        """What the tokenizer adds before a text, such as BOS or CLS."""
        self.trailing_ids: TokenIds = tuple(encoding.ids[content[-1] + 1 :])
        """What it adds after a text, such as EOS or SEP."""

        pair = self._private.encode("a", "a")
        passes_token_types = "token_type_ids" in tokenizer.model_input_names
        self.has_token_types = passes_token_types and 1 in pair.type_ids
        """Whether the tokenizer gives the model token type 1 for the second text of a pair."""
        self.keeps_line_breaks = "\n" in self.decode(self.encode(["a\na"])[0])
        self._dropped_spaces: dict[int, str] = {}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = state
        self._private.encode_special_tokens = True  # A tokenizer's copy forgets this.

    def literal(self, text: str) -> str:
        """Mark text as the template's, so that the special tokens that it spells count."""
        return self._special_pattern.sub(lambda match: self._aliases[match[0]], text)

    def break_special_tokens(self, text: str, marker: str) -> str:
        """Put `marker` inside each special token's spelling, so that `literal` passes over it."""
        return self._special_pattern.sub(lambda match: marker.join(match[0]), text)

    def is_control_token(self, token: int) -> bool:
        """Whether a token was added to mark structure. Not all that are have the special flag."""
        return token in self.special or bool(self._added_tokens.get(token, "").strip())

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        """Each text's ids, without `leading_ids` and `trailing_ids`."""
        real_id = self._real_ids.get
        encoded = []
        # An `Encoding` takes many times the memory of its ids, so hold few at once.
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            chunk = texts[start : start + _TEXTS_PER_CALL]
            for encoding in self._private.encode_batch_fast(chunk, add_special_tokens=False):
                ids = encoding.ids
                encoded.append(tuple(map(real_id, ids, ids)))  # An id is its own default.
        return encoded

    def encode_answers(
        self, texts: Sequence[str], context: AnswerContext = AFTER_WORD
    ) -> list[TokenIds]:
        """Each answer's ids as it reads in running text, with its leading space if it has one."""
        # Alone, an answer would get whatever a tokenizer puts at the start of a string.
        joined = [context.preceding + context.prefix + text for text in texts]
        preceding_ids, *joined_ids = self.encode([context.preceding, *joined])
        answers = []
        for text, ids in zip(texts, joined_ids, strict=True):
            shared = common_length(preceding_ids, ids)
            if shared < len(preceding_ids) and context.split_merged:
                # A newline and an indent may be one token, but the input already has the newline.
                [after_boundary] = self.encode([self.soft + context.prefix + text])
                answers.append(after_boundary[1:])
            else:
                answers.append(ids[shared:])
        return answers

    def encode_with_offsets(self, texts: Sequence[str]) -> Iterator[tuple[TokenIds, Offsets]]:
        """Do as `encode` does, and also say where in its text each token is."""
        real_id = self._real_ids.get
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            chunk = texts[start : start + _TEXTS_PER_CALL]
            for encoding in self._private.encode_batch(chunk, add_special_tokens=False):
                ids = encoding.ids
                yield tuple(map(real_id, ids, ids)), encoding.offsets

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, less any special ones."""
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def dropped_spaces(self, ids: Sequence[int]) -> str:
        """The leading spaces that `decode` omits, as SentencePiece does at the start of a text."""
        first = next((token for token in ids if token not in self.special), None)
        if first is None:
            return ""
        if first not in self._dropped_spaces:
            [word] = self.encode(["a"])
            in_context = self.decode([*word, first]).removeprefix(self.decode(word))
            count = _count_leading_spaces(in_context) - _count_leading_spaces(self.decode([first]))
            self._dropped_spaces[first] = " " * count
        return self._dropped_spaces[first]

    def _copy_tokenizer(self, source: Tokenizer, spellings: set[str]) -> Tokenizer:
        """A copy in which none of the special tokens' `spellings` reads as that token."""
        state = json.loads(source.to_str())
        model = state["model"]
        # These two find a special token in their own vocabulary, whatever they are told.
        if model["type"] == "Unigram":
            for entry in model["vocab"]:
                if entry[0].lstrip("▁") in spellings:
                    entry[0] += self._secret
        elif model["type"] == "WordLevel":
            for spelling in (spellings & model["vocab"].keys()) - {model["unk_token"]}:
                model["vocab"][spelling + self._secret] = model["vocab"].pop(spelling)
        # Hidden tokens would be given fresh ids, and push the other added tokens along.
        if model["type"] in ("Unigram", "WordLevel"):
            for token in state["added_tokens"]:
                if token["special"] and token["content"] != model.get("unk_token"):
                    token["content"] += self._secret
        private = Tokenizer.from_str(json.dumps({**state, "padding": None, "truncation": None}))
        private.encode_special_tokens = True
        return private

    def _add_alias(self, real_id: int, like: AddedToken) -> str:
        """Add a secret spelling for a token, which takes in the spaces around it as `like` does."""
        alias = f"\ue000{self._secret}{real_id}\ue001"
        token = AddedToken(alias, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False)
        self._private.add_tokens([token])
        self._real_ids[self._private.token_to_id(alias)] = real_id
        return alias

    def _sentinel(self, number: int) -> int | None:
        # mT5 was trained with the first spelling, and T5 has only the second.
        for spelling in (f"▁<extra_id_{number}>", f"<extra_id_{number}>"):
            token_id = self.tokenizer.backend_tokenizer.token_to_id(spelling)
            if token_id is not None:
                return token_id
        return None


def common_length(first: TokenIds, second: TokenIds) -> int:
    """The length of the longest prefix that two sequences share."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _count_leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
