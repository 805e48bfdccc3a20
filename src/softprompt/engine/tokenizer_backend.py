"""Give a tokenizer that is written in Python a `tokenizers` backend with the same ids."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from softprompt.errors import SoftpromptError


def with_tokenizers_backend(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return `tokenizer` if the `tokenizers` library backs it, or else an equivalent that it does.

    Templates need that backend for its offsets, and to keep special tokens out of a row's text.
    """
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    # By name, since importing these classes is slow, and Mistral's needs mistral-common.
    class_name = type(tokenizer).__name__
    if class_name == "ByT5Tokenizer":
        return _convert_byt5(tokenizer)
    if class_name == "MistralCommonBackend":
        return _convert_mistral(tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise SoftpromptError(
            f"Expected a transformers tokenizer, but found {class_name}. "
            "Load one with AutoTokenizer.from_pretrained."
        )
    raise SoftpromptError(
        f"{class_name} is written in Python, and templates need a tokenizer that the `tokenizers` "
        "library backs. If the checkpoint has a tokenizer.json, load that with "
        "PreTrainedTokenizerFast.from_pretrained, and call PromptModel(backbone, tokenizer). "
        "Otherwise choose another model."
    )


def _convert_mistral(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerFast:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    path = tokenizer._tokenizer_path
    if path.suffix != ".json":
        raise SoftpromptError(
            f"Of mistral-common's tokenizers only tekken.json can be used, but found {path.name}. "
            "Load it with AutoTokenizer.from_pretrained(name, mistral_format=False)."
        )
    converted = convert_tekken_tokenizer(str(path))
    converted.add_bos_token = True  # mistral-common adds it, but the conversion doesn't.
    return converted


def _convert_byt5(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerFast:
    """ByT5's ids are its special tokens, then the 256 bytes, then its sentinels."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    added_tokens = tokenizer.added_tokens_decoder
    vocabulary = {name: tokenizer.offset + byte for byte, name in bytes_to_unicode().items()}
    vocabulary |= {token.content: token_id for token_id, token in added_tokens.items()}
    # GPT-2's byte-level scheme with no merges. A byte fallback would give the same ids, but it
    # can't decode any of a text that ends in half a character.
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.add_special_tokens(list(added_tokens.values()))
    backend.decoder = decoders.ByteLevel()
    eos = tokenizer.eos_token
    backend.post_processor = processors.TemplateProcessing(
        single=f"$A {eos}", pair=f"$A {eos} $B {eos}", special_tokens=[(eos, vocabulary[eos])]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=eos,
        pad_token=tokenizer.pad_token,
        unk_token=tokenizer.unk_token,
        model_max_length=tokenizer.model_max_length,
        name_or_path=tokenizer.name_or_path,
    )
