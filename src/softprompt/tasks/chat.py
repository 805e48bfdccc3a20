"""Find what a chat template writes around the user's message and the assistant's answer.

For a single exchange, the template is rendered once, around markers. A conversation's messages go
through it each time. Either way, no row's text can spell a special token or the start of a turn.
"""

import datetime
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from softprompt.errors import (
    SoftpromptError,
    SoftpromptWarning,
    first_line,
    format_list,
    short_repr,
)
from softprompt.tasks.example import TokenIds
from softprompt.tasks.rows import as_unicode
from softprompt.tasks.vocabulary import AnswerContext, Vocabulary

SYSTEM, USER, ANSWER, _NEXT_USER, _BREAK = "\ue002", "\ue003", "\ue004", "\ue005", "\ue006"
RoleAndText = tuple[str, str]

# These would change what `apply_chat_template` returns, or let a prompt file bring Jinja code.
_RESERVED_OPTIONS = frozenset(
    [
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "strftime_now",
        "tokenize",
        "tokenizer_kwargs",
        "truncation",
    ]
)
_START_OF_THOUGHTS, _END_OF_THOUGHTS = "<think>", "</think>"
_ZERO_WIDTH_SPACE = "\u200b"
_TAG = re.compile(r"<<?[^<>\s]+>>?|\[/?[A-Z_]+\]")
"""The forms of `<|user|>`, `<<SYS>>` and `[INST]`, which some templates write as plain text."""
# transformers hands a template only plain data, so the clock is replaced by a macro of that name.
_FIXED_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for directive, value in fixed_date %}"
    "{% set result.text = result.text.replace(directive, value) %}"
    "{% endfor %}{{ result.text }}{% endmacro %}\n"
)


@dataclass(frozen=True)
class ChatFormat:
    """The text around one exchange. The default is that of a task with no chat template."""

    before_user: str = ""
    after_user: str = ""
    """All that stands between the user's message and the answer."""
    trims_user: bool = False
    """Whether the template strips the space around a message."""
    end_id: int | None = None
    """The token that closes the assistant's turn."""
    space_before_end: TokenIds = ()
    answer_context: AnswerContext | None = None
    """How the answer joins on, if the template settles that."""
    template: "ChatTemplate | None" = None
    after_user_in_prompt: str = ""
    """What the template's generation prompt has in the place of `after_user`."""
    markers: re.Pattern[str] | None = None
    """Finds the template's structure that ordinary text could spell, having no special flag."""
    turn_markers: re.Pattern[str] | None = None
    """Those that separate turns. An assistant may write the others, such as `<think>`."""

    def escape(self, text: str) -> str:
        """A row's text, with a zero-width space inside anything that would read as a marker."""
        return _break_matches(self.markers, text)

    def render_conversation(self, messages: Sequence[RoleAndText]) -> str:
        """The model's input for the assistant's turn that follows `messages`."""
        assert self.template is not None
        escaped = []
        for role, text in messages:
            markers = self.turn_markers if role == "assistant" else self.markers
            # A break of the text's own would hide a marker here, and be gone after rendering.
            text = _break_matches(markers, text.replace(_BREAK, ""))
            escaped.append((role, self.template.vocabulary.break_special_tokens(text, _BREAK)))
        prompt = self.template.render(escaped, add_generation_prompt=True).replace(_BREAK, "")
        if not prompt.endswith(self.after_user_in_prompt):
            return prompt  # A message has changed how the turn opens, as "/no_think" can.
        return prompt.removesuffix(self.after_user_in_prompt) + self.after_user

    def around_earlier_answer(self) -> tuple[str, str]:
        """The text between a user's message and its answer, and from there to the next message."""
        assert self.template is not None
        turns = [("user", USER), ("assistant", ANSWER), ("user", _NEXT_USER)]
        rendered = self.template.render(turns, add_generation_prompt=True)
        for marker in (USER, ANSWER, _NEXT_USER):
            require_once(marker, rendered)
        before, _, after = rendered.partition(USER)[2].partition(ANSWER)
        return before, after.partition(_NEXT_USER)[0]

    def prepare_answer(self, text: str) -> str:
        """An assistant's message as it is learned after `render_conversation`."""
        self.check_answer(text)
        text = self.trim(text)
        if self.after_user.rstrip().endswith(_START_OF_THOUGHTS):  # The input has opened them.
            text = text.removeprefix(_START_OF_THOUGHTS).lstrip("\n")
        return _break_matches(self.turn_markers, text)

    def wrap(self, text: str) -> str:
        """The model's input, with `text` as the user's message."""
        return self.before_user + self.trim(text) + self.after_user

    def trim(self, text: str) -> str:
        """A message as the template writes it."""
        return text.strip() if self.trims_user else text

    def check_answer(self, text: str) -> None:
        """Refuse to train on thoughts in a place where the template has already closed them."""
        if self.answer_context and _END_OF_THOUGHTS in self.after_user and _END_OF_THOUGHTS in text:
            raise SoftpromptError(
                "the answer holds thoughts, but it would follow the chat template's empty ones. "
                "To learn them, pass chat_options={'add_generation_prompt': True}."
            )


class ChatTemplate:
    """A tokenizer's chat template, with a task's options and date."""

    def __init__(
        self, vocabulary: Vocabulary, options: Mapping[str, Any], date: str | None
    ) -> None:
        if not vocabulary.tokenizer.chat_template:
            raise SoftpromptError(
                "The task has chat=True, but this model's tokenizer has no chat template. "
                "Use a chat model, or leave chat off."
            )
        self.vocabulary = vocabulary
        self.content_as_parts = False
        """Whether to give a message as a list of parts, as multimodal models' templates want."""
        self._options = dict(options)
        self.answer_follows_prompt = bool(self._options.pop("add_generation_prompt", False))
        try:
            source = vocabulary.tokenizer.get_chat_template(tools=options.get("tools"))
        except ValueError as error:
            raise SoftpromptError(f"Can't choose a chat template: {first_line(error)}") from error
        self.source: str = source
        unused = [name for name in self._options if name not in source]
        if unused:
            message = f"This model's chat template has no option {format_list(unused)}."
            warnings.warn(message, SoftpromptWarning, stacklevel=2)
        if date is not None and "strftime_now" in source:
            self._options["chat_template"] = _FIXED_DATE_MACRO + source
            self._options["fixed_date"] = _date_directives(date)

    def render(self, messages: Sequence[RoleAndText], add_generation_prompt: bool = False) -> str:
        """The template's text for a conversation, with its special tokens marked as such."""
        conversation = []
        for role, text in messages:
            content = [{"type": "text", "text": text}] if self.content_as_parts else text
            conversation.append({"role": role, "content": content})
        try:
            rendered = self.vocabulary.tokenizer.apply_chat_template(
                conversation,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self._options,
            )
        except TemplateSyntaxError as error:
            raise SoftpromptError(
                f"The model's chat template is not valid Jinja: {first_line(error)}, in its line "
                f"{error.lineno}. Correct the template, or leave chat off."
            ) from error
        except (TemplateError, TypeError, ValueError) as error:
            raise SoftpromptError(
                f"The model's chat template refused the messages: {first_line(error)}. If it has "
                "no system role, put that text in the user's message. Check any chat_options too."
            ) from error
        return self.vocabulary.literal(str(rendered))


def parse_chat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check a user's `chat_options`, and return them as a file would hold them."""
    reserved = sorted(_RESERVED_OPTIONS.intersection(options))
    if reserved:
        raise SoftpromptError(
            f"chat_options can't set {format_list(reserved)}. "
            "It takes the template's variables, such as enable_thinking."
        )
    try:
        text = json.dumps(dict(options), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        raise SoftpromptError(
            "chat_options are saved with the task, so they must be JSON values, "
            f"but found {short_repr(options)}."
        ) from None
    return json.loads(as_unicode(text, "chat_options"))


def parse_chat_date(date: str) -> str:
    """Check a user's `chat_date`."""
    try:
        return datetime.date.fromisoformat(date).isoformat()
    except ValueError:
        raise SoftpromptError(
            f"chat_date must be a date such as '2025-07-31', but is {short_repr(date)}."
        ) from None


def read_chat_format(template: ChatTemplate, system: str | None) -> ChatFormat:
    """Place the answer exactly where the template writes an assistant's message."""
    vocabulary = template.vocabulary
    _choose_content_form(template)
    opening: list[RoleAndText] = []
    if system is not None:
        marked = [("system", SYSTEM), ("user", USER)]
        require_system(template.render(marked, add_generation_prompt=True))
        # A template may act on the system message's words, as SmolLM3's does on "/no_think".
        opening = [("system", vocabulary.break_special_tokens(system, _BREAK))]

    question = [*opening, ("user", USER)]
    prompt = require_once(USER, template.render(question, add_generation_prompt=True))
    padded = template.render([*opening, ("user", f" {USER} ")], add_generation_prompt=True)
    answered = template.render([*question, ("assistant", ANSWER)])
    up_to_answer, _, closing = require_once(ANSWER, answered).partition(ANSWER)

    # The start is the generation prompt's, since Mistral's templates show the system message only
    # while the user's turn is the last.
    before_user, _, after_user_in_prompt = prompt.partition(USER)
    after_user = after_user_in_prompt
    if not template.answer_follows_prompt:
        after_user = require_once(USER, up_to_answer).partition(USER)[2]
    if not closing.strip():
        # GLM's turns have no end token: the model stops by opening the user's next turn.
        continued = template.render([*question, ("assistant", ANSWER), ("user", _NEXT_USER)])
        closing = continued.partition(ANSWER)[2].partition(_NEXT_USER)[0]

    # A tokenizer joins a space to the word after it, so the space goes with the answer.
    header = after_user.rstrip(" ")
    end_id, space_before_end = _find_end(vocabulary, closing)
    turn_markers = _find_turn_markers(template)
    in_source = {token for token in _unflagged_tokens(vocabulary) if token in template.source}
    return ChatFormat(
        before_user=before_user.replace(_BREAK, ""),
        after_user=header.replace(_BREAK, ""),
        trims_user=padded == prompt,
        end_id=end_id,
        space_before_end=space_before_end,
        answer_context=AnswerContext("a" + header, prefix=after_user[len(header) :]),
        template=template,
        after_user_in_prompt=after_user_in_prompt.replace(_BREAK, ""),
        markers=_compile_markers(turn_markers | in_source),
        turn_markers=_compile_markers(turn_markers - {_START_OF_THOUGHTS, _END_OF_THOUGHTS}),
    )


def require_once(marker: str, rendered: str) -> str:
    """Return the rendered text, if it holds the message that `marker` stands for just once."""
    if rendered.count(marker) != 1:
        raise SoftpromptError(
            "The model's chat template drops or repeats a message. "
            "Leave chat off, and write the turns in the task's template."
        )
    return rendered


def require_system(rendered: str) -> None:
    """Refuse a template that leaves the system message out."""
    if SYSTEM not in rendered:
        raise SoftpromptError(
            "The model's chat template drops the system message. Move that text into instruction=."
        )


def _date_directives(date: str) -> list[tuple[str, str]]:
    """Each of `strftime`'s directives with its value at the start of that day."""
    day = datetime.date.fromisoformat(date)
    directives = [(f"%{code}", day.strftime(f"%{code}")) for code in "aAbBcdDeFHIjmMpRSTUwWxXyYzZ"]
    return [*directives, ("%-d", str(day.day)), ("%-m", str(day.month))]


def _choose_content_form(template: ChatTemplate) -> None:
    """Give messages as lists of parts only if the template shows them in no other form."""
    for as_parts in (False, True):
        template.content_as_parts = as_parts
        with suppress(SoftpromptError):
            if USER in template.render([("user", USER)]):
                return
    template.content_as_parts = False  # So that the error is the one for plain text.


def _find_end(vocabulary: Vocabulary, closing: str) -> tuple[int | None, TokenIds]:
    """The first control token after the answer, and any white space that is written before it."""
    [ids] = vocabulary.encode_answers([closing], AnswerContext("a", prefix=""))
    for index, token in enumerate(ids):
        if vocabulary.is_control_token(token):
            between = ids[:index]
            return token, (() if vocabulary.decode(between).strip() else between)
    return None, ()


def _find_turn_markers(template: ChatTemplate) -> set[str]:
    """What the template writes around turns, other than special tokens."""
    turns = [("user", USER), ("assistant", USER), ("user", USER)]
    gaps: list[str] = []  # The text before, between and after the messages.
    for messages in (turns[:1], turns, [("system", USER), *turns]):
        with suppress(SoftpromptError):  # Some templates have no system role.
            gaps = template.render(messages, add_generation_prompt=True).split(USER)
    unflagged = _unflagged_tokens(template.vocabulary)
    markers = {tag for gap in gaps for tag in _TAG.findall(gap)}
    markers |= {token for token in unflagged if any(token in gap for gap in gaps)}
    # A line such as "### Assistant:" is a marker too, unless it needs a token that text can't give.
    lines = {line.strip() for gap in gaps[-3:] for line in gap.splitlines()}
    lines = {line for line in lines if not any(marker in line for marker in markers)}
    for line, ids in zip(lines, template.vocabulary.encode(list(lines)), strict=True):
        if not any(map(template.vocabulary.is_control_token, ids)):
            markers.add(line)
    return markers


def _unflagged_tokens(vocabulary: Vocabulary) -> list[str]:
    """The added tokens that any text can spell, as it can Qwen's `<think>`."""
    added = vocabulary.tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    return [token.content for token in added if not token.special and token.content.strip()]


def _compile_markers(markers: set[str]) -> re.Pattern[str] | None:
    """A pattern for the first character of each marker, so that overlapping ones are all found."""
    parts = [f"{re.escape(m[0])}(?={re.escape(m[1:])})" for m in sorted(markers) if len(m) > 1]
    return re.compile("|".join(parts)) if parts else None


def _break_matches(pattern: re.Pattern[str] | None, text: str) -> str:
    return text if pattern is None else pattern.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
