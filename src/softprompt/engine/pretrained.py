"""Call transformers' `from_pretrained` safely and quietly, for a model or for an adapter on one."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import patch_environment
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file, is_peft_available, logging

from softprompt.errors import SoftpromptError, format_list, short_repr

AutoClass = type["transformers.AutoModel"]
ADAPTER_CONFIG = "adapter_config.json"
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "proxies")
_LOADING_LOCK = threading.RLock()


@dataclass(frozen=True)
class Repository:
    """A model's folder or Hub repository, with the options that say how to reach it."""

    name: str
    hub_options: dict[str, Any]

    def find(self, filename: str) -> Path | None:
        """The local path of one of its files, downloaded if need be, or None if it has none."""
        path = cached_file(
            self.name, filename, _raise_exceptions_for_missing_entries=False, **self.hub_options
        )
        return None if path is None else Path(path)

    def may_hide(self, filename: str) -> bool:
        """Whether a file that `find` didn't find may be on the Hub, but out of reach."""
        if Path(self.name).is_dir():
            return False
        options = {key: value for key, value in self.hub_options.items() if key != "proxies"}
        path = Path(options.pop("subfolder", ""), filename).as_posix()
        # The cache remembers the files that the Hub has said it doesn't have.
        if try_to_load_from_cache(
            self.name, path, options.get("cache_dir"), options.get("revision")
        ):
            return False
        try:
            hf_hub_download(self.name, path, **options)
        except LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the Hub's headers, so it is reported as a failed connection.
            response = getattr(error.__cause__, "response", None)
            return response is None or response.status_code != 404
        except EntryNotFoundError:
            return False
        return True

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The object in one of its JSON files, or None if it has no such file."""
        path = self.find(filename)
        if path is None:
            return None
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise SoftpromptError(f"its {filename} is not a JSON object.")
        return content

    def pinned(self) -> "Repository":
        """The same at one commit, so that the files that are checked are those that are loaded."""
        path = self.find("config.json") or self.find(ADAPTER_CONFIG)
        if path is None or Path(self.name).is_dir():
            return self
        # The Hub's cache keeps a file at .../snapshots/COMMIT/SUBFOLDER/FILE.
        subfolder_depth = len(Path(self.hub_options.get("subfolder", "")).parts)
        commit = path.parents[subfolder_depth].name
        return replace(self, hub_options={**self.hub_options, "revision": commit})


def load_pretrained(
    name: str,
    choose_auto_class: Callable[[PreTrainedConfig], AutoClass],
    options: dict[str, Any],
    unused_modules: tuple[str, ...] = (),
    if_headless: Callable[[PreTrainedModel, Repository], PreTrainedModel] | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model, with its adapter if `name` is one, and its tokenizer.

    Args:
        name: A folder, or a name on the Hugging Face Hub.
        choose_auto_class: Gives the class, such as `AutoModelForCausalLM`, that loads a config.
        options: Keyword arguments of transformers' `from_pretrained`. With
            `use_safetensors=True`, no weights are read from any other kind of file.
        unused_modules: Modules that the caller never runs, so their weights may be missing.
        if_headless: Makes the model that is returned from an encoder whose checkpoint has no
            language-modelling head. Without it, such a checkpoint is refused.
    """
    options = dict(options)
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    # Left unsaid, transformers would offer to run a stranger's code.
    trust_remote_code = options.setdefault("trust_remote_code", False)
    # On a GPU it would also download kernels from the Hub, some of which have no backward pass.
    options.setdefault("use_kernels", False)
    safetensors_only = bool(options.get("use_safetensors"))

    with _loading_environment():
        repository = Repository(name, hub_options)
        if safetensors_only:
            repository = repository.pinned()
        base = _base_model_of(repository, safetensors_only)
        config = transformers.AutoConfig.from_pretrained(
            base.name, trust_remote_code=trust_remote_code, **base.hub_options
        )
        if safetensors_only:
            _require_safetensors(base, config, options.get("variant"))
            # A config may name an attention kernel on the Hub, which is code.
            options.setdefault("attn_implementation", None)

        has_tokenizer = repository.find("tokenizer_config.json") is not None
        tokenizer = _load_tokenizer(repository if has_tokenizer else base, trust_remote_code)

        # transformers would explain a wrong shape only in its log, so that is checked below.
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        auto_class = choose_auto_class(config)
        model, report = auto_class.from_pretrained(base.name, **options, **base.hub_options)
        if if_headless is not None and _is_headless_encoder(model, auto_class, report):
            model = if_headless(model, base)
            report["missing_keys"] = []
        _require_all_weights(report, unused_modules)
        if base is not repository:
            _load_adapter(model, repository)
    return model, tokenizer


def _is_headless_encoder(
    model: PreTrainedModel, auto_class: AutoClass, report: dict[str, Any]
) -> bool:
    """Whether a checkpoint has all of an encoder's body, but no masked-LM head."""
    missing = report["missing_keys"]
    if auto_class is transformers.AutoModelForTextEncoding:
        return not missing
    if auto_class is not transformers.AutoModelForMaskedLM or not missing:
        return False
    return not any(key.startswith(f"{model.base_model_prefix}.") for key in missing)


def _load_tokenizer(repository: Repository, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    options = {"trust_remote_code": trust_remote_code, **repository.hub_options}
    if repository.find("tokenizer.json") is not None:
        # With mistral-common installed, transformers would pass over this file and its template.
        options["mistral_format"] = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository.name, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise SoftpromptError("it has no tokenizer. Save one there with save_pretrained.")
    return tokenizer


def _base_model_of(repository: Repository, safetensors_only: bool) -> Repository:
    """The repository that holds the model's weights: for an adapter, its base model's."""
    adapter = repository.read_json(ADAPTER_CONFIG)
    if adapter is None:
        return repository
    if "num_virtual_tokens" in adapter:
        raise SoftpromptError(
            "it holds a PEFT prompt, not a model. Load its base model, "
            f"{short_repr(adapter.get('base_model_name_or_path'))}, and pass it to load_task."
        )
    if not is_peft_available():
        raise SoftpromptError("it holds a PEFT adapter. Run `pip install peft` to load it.")
    if safetensors_only and repository.find("adapter_model.safetensors") is None:
        raise _not_safetensors("it has no adapter_model.safetensors")
    if Path(repository.name).is_dir() and repository.find("config.json") is not None:
        return repository  # It holds both, and transformers loads them together.

    base_name = adapter.get("base_model_name_or_path")
    if not isinstance(base_name, str) or not base_name:
        raise SoftpromptError(f"its {ADAPTER_CONFIG} has no base_model_name_or_path. Add one.")
    hub_options = {**repository.hub_options, "subfolder": ""}
    hub_options["revision"] = adapter.get("revision") or "main"
    base = Repository(base_name, hub_options)
    if safetensors_only:
        base = base.pinned()
    if base.find(ADAPTER_CONFIG) is not None:
        raise SoftpromptError(
            f"its base model, {short_repr(base_name)}, is an adapter too. "
            "Merge that one into its own base with merge_and_unload()."
        )
    return base


def _load_adapter(model: PreTrainedModel, repository: Repository) -> None:
    report = model.load_adapter(
        repository.name,
        adapter_kwargs=dict(repository.hub_options),
        download_kwargs=dict(repository.hub_options),
    )
    _require_all_weights(report.to_dict(), ())
    # A prompt file must name the adapter, as the base model alone computes something else.
    model.name_or_path = model.config.name_or_path = repository.name


def _require_safetensors(
    repository: Repository, config: PreTrainedConfig, variant: str | None
) -> None:
    """Check the files that transformers will read. It trusts a config and a shard index."""
    # An Auto class may load only the text half of a config, which can name a file of its own.
    configs = (config, config.get_text_config())
    suffix = f".{variant}" if variant else ""
    for filename in (getattr(part, "transformers_weights", None) for part in configs):
        if filename is None:
            if repository.find(f"model{suffix}.safetensors") is None:
                _require_safetensors_shards(repository, f"model.safetensors.index{suffix}.json")
        elif str(filename).endswith(".safetensors.index.json"):
            _require_safetensors_shards(repository, filename)
        elif not str(filename).endswith(".safetensors"):
            raise _not_safetensors(f"its config names {short_repr(filename)}")


def _require_safetensors_shards(repository: Repository, index_name: str) -> None:
    index = repository.read_json(index_name)
    if index is None:
        raise _not_safetensors("it has no model.safetensors")
    for filename in dict(index.get("weight_map", {})).values():
        if not str(filename).endswith(".safetensors"):
            raise _not_safetensors(f"its shard index names {short_repr(filename)}")


def _not_safetensors(finding: str) -> SoftpromptError:
    return SoftpromptError(
        f"{finding}. A model that a shared file names is loaded only from safetensors, because "
        "other formats are pickles. If you trust it, load it with transformers and write it to a "
        "folder with save_pretrained."
    )


def _require_all_weights(report: dict[str, Any], unused_modules: tuple[str, ...]) -> None:
    mismatched = sorted(key for key, *_ in report["mismatched_keys"])
    if mismatched:
        raise SoftpromptError(
            f"its weights for {format_list(mismatched, 3)} have other shapes than its config gives."
        )
    missing = sorted(key for key in report["missing_keys"] if not key.startswith(unused_modules))
    if missing:
        raise SoftpromptError(
            f"it has no weights for {format_list(missing, 3)}, so they would be random. "
            "Use a checkpoint that has its language-modelling head."
        )


@contextmanager
def _loading_environment() -> Iterator[None]:
    """Change, for one load, the process-wide settings that transformers takes no argument for."""
    variables = {
        # Otherwise a repository without safetensors makes it call a conversion service.
        "DISABLE_SAFETENSORS_CONVERSION": "1",
        # Otherwise, with FSDP in the user's accelerate config, only rank 0 gets any weights.
        "FSDP_CPU_RAM_EFFICIENT_LOADING": "false",
    }
    with _LOADING_LOCK, patch_environment(**variables), quiet_transformers():
        yield


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars, unless the user has asked for more detail.

    The bars of downloads are the Hub client's, and stay.
    """
    with _LOADING_LOCK:
        verbosity = logging.get_verbosity()
        if verbosity < logging.WARNING:
            yield
            return
        logging.set_verbosity(max(verbosity, logging.ERROR))
        previous_hook = logging.set_tqdm_hook(_hidden_progress_bar)
        try:
            yield
        finally:
            logging.set_tqdm_hook(previous_hook)
            logging.set_verbosity(verbosity)


def _hidden_progress_bar(
    factory: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    return factory(*args, **{**kwargs, "disable": True})
