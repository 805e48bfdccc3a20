"""The bodies of requests and responses, as `/docs` and the OpenAPI schema show them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_TOP_LOGPROBS = 20
UNSUPPORTED = (
    "best_of",
    "echo",
    "suffix",
    "logit_bias",
    "frequency_penalty",
    "presence_penalty",
    "response_format",
    "tools",
    "tool_choice",
)
"""Settings that would not be applied, and so may only have the value that changes nothing."""

FinishReason = Literal["stop", "length"]


class PredictRequest(BaseModel):
    """Rows to answer. With neither `task` nor `tasks`, every task is asked of every row."""

    model_config = ConfigDict(extra="forbid")

    task: str | list[str] | None = Field(None, description="A task's name, or one for each row.")
    tasks: list[str] | None = Field(None, min_length=1, description="Tasks to ask of every row.")
    rows: list[str | dict[str, Any]] = Field(description="Texts, or objects of a task's fields.")
    options: dict[str, Any] = Field({}, description="Decoding options, such as max_new_tokens.")


class Span(BaseModel):
    """A labelled piece of a text, by the offsets of its characters."""

    start: int
    end: int
    label: str | int
    text: str


class Result(BaseModel):
    """One task's answer for one row. The prediction is null if the task abstains."""

    prediction: str | int | float | list[str | int] | list[Span] | None
    probabilities: dict[str, float] | None = None


class PredictResponse(BaseModel):
    results: list[Result] | list[dict[str, Result]] = Field(
        description="For each row, its result or, unless `task` was given, each task's."
    )
    versions: dict[str, str] = Field(description="The version of each task that answered.")


class StreamOptions(BaseModel):
    include_usage: bool = False


class OpenAIRequest(BaseModel):
    """What OpenAI's two kinds of request have in common."""

    model_config = ConfigDict(extra="forbid")

    model: str = Field(description="A task's name.")
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    n: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=0)
    frequency_penalty: float | None = Field(None, ge=0, le=0)
    presence_penalty: float | None = Field(None, ge=0, le=0)

    def options(self) -> dict[str, Any]:
        """The options for generating that were given, under transformers' names."""
        named = {
            "max_new_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": None if self.top_p == 1 else self.top_p,  # Clients send 1 to mean nothing.
            "stop_strings": self.stop or None,
            "seed": self.seed,
        }
        return {name: value for name, value in named.items() if value is not None}


class CompletionRequest(OpenAIRequest):
    """OpenAI's request for a completion. `prompt` fills the task's template."""

    prompt: str | list[str] | dict[str, Any] | list[dict[str, Any]]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str = Field(examples=["user"])
    content: str | list[dict[str, Any]] | None = None


class TextFormat(BaseModel):
    type: Literal["text"]


class ChatRequest(OpenAIRequest):
    """OpenAI's request for a chat completion."""

    messages: list[ChatMessage]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: TextFormat | None = None
    tools: list[dict[str, Any]] | None = Field(None, max_length=0)
    tool_choice: Literal["none", "auto"] | None = None
    parallel_tool_calls: bool | None = None
    metadata: dict[str, str] | None = None
    store: Literal[False] | None = None

    def options(self) -> dict[str, Any]:
        if self.max_completion_tokens is None:
            return super().options()
        return {**super().options(), "max_new_tokens": self.max_completion_tokens}


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class OpenAIResponse(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str = Field(description="The version of the task that answered.")
    usage: Usage


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason


class CompletionResponse(OpenAIResponse):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int] | None


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]


class ChatChoice(BaseModel):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatResponse(OpenAIResponse):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ModelCard(BaseModel):
    """A task. `created` is when this version of it began to be served."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "softprompt"
    version: str


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Health(BaseModel):
    status: Literal["ok", "down"]
    tasks: int
    skipped_files: int
    pending_rows: int


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: Error
