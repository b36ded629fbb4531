"""What surrounds a text encoder's layers: its tokenizer, prefix and limit before them, and its pooling after.

They come from the files of transformers and of sentence-transformers. Without the latter, the pooling is the mean of
the tokens, as in that library.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from netapix.errors import WeightsError, format_list
from netapix.features.tokens import TokenInput
from netapix.pretrained import bert
from netapix.pretrained.hub import ModelFiles
from netapix.spec import Spec

E5_PREFIX = "query: "  # which its authors advise for every task but retrieval; only its model card says so
_E5_NAME = re.compile(r"(?<![a-z0-9])e5[-_](small|base|large)(?!.*instruct)", re.IGNORECASE)
_POOLING_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


class TextPipeline(NamedTuple):
    text_input: TokenInput
    poolings: list[str]  # of `bert.POOLINGS`
    normalizes: bool
    omitted: list[str]  # the steps that its own library takes, and netapix does not


def read_pipeline(files: ModelFiles, config: Mapping[str, Any]) -> TextPipeline:
    """The pipeline of a model whose `config.json` has been read."""
    modules = {
        module["type"].rpartition(".")[2]: module["path"] for module in files.read_json_or_empty("modules.json", list)
    }
    sentence_settings = files.read_json_or_empty("sentence_bert_config.json", dict) if modules else {}
    model_settings = (
        files.read_json_or_empty("config_sentence_transformers.json", dict, is_rare=True) if modules else {}
    )
    tokenizer_settings = files.read_json_or_empty("tokenizer_config.json", dict)
    positions = bert.max_positions(config)
    max_tokens = sentence_settings.get("max_seq_length") or tokenizer_settings.get("model_max_length") or positions
    text_input = TokenInput(
        spec=Spec.of(int(min(max_tokens, positions))),
        encoder=files.name,
        definition=_read_tokenizer(files, tokenizer_settings, lowercase=bool(sentence_settings.get("do_lower_case"))),
        prefix=_read_prefix(files, config, model_settings),
    )
    poolings = _read_poolings(files, modules["Pooling"], text_input.prefix) if "Pooling" in modules else ["mean"]
    omitted = [f"{name} module" for name in modules if name not in ("Transformer", "Pooling", "Normalize")]
    if model_settings.get("truncate_dim"):
        omitted.append("truncate_dim")
    if tokenizer_settings.get("truncation_side", "right") != "right":
        omitted.append("truncation_side")
    return TextPipeline(text_input, poolings, "Normalize" in modules, omitted)


def _read_tokenizer(files: ModelFiles, settings: dict[str, Any], lowercase: bool) -> str:
    from netapix.formats import tokenizer

    path = files.find_file("tokenizer.json")
    vocabulary = None if path else files.find_file("vocab.txt")
    is_plain_bert = settings.get("tokenizer_class", "BertTokenizer").startswith(("BertTok", "DistilBertTok"))
    if path:
        definition = path.read_text("utf-8")
    elif vocabulary and is_plain_bert:
        definition = tokenizer.from_word_pieces(vocabulary)
    else:
        raise WeightsError("it has no tokenizer.json; load its tokenizer in transformers, and save it beside the model")
    return tokenizer.configure(definition, settings, lowercase)


def _read_prefix(files: ModelFiles, config: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """The default prompt among the `settings`, or else E5's prefix if the model's name or card says that it is one."""
    if settings.get("default_prompt_name"):
        return settings["prompts"][settings["default_prompt_name"]]
    names = [files.name, config.get("_name_or_path", ""), files.card_title()]
    return E5_PREFIX if any(map(_E5_NAME.search, names)) else ""


def _read_poolings(files: ModelFiles, folder: str, prefix: str) -> list[str]:
    settings = files.read_json(f"{folder}/config.json")
    if settings is None:
        raise WeightsError(f"it lacks {folder}/config.json, which says how its tokens are pooled; copy that too")
    # Older files have a flag for each mode, such as `pooling_mode_cls_token`.
    set_keys = [key for key, value in settings.items() if value is True]
    flags = [key.removeprefix("pooling_mode_") for key in set_keys if "mode_" in key]
    modes = settings.get("pooling_mode") or sorted(_POOLING_FLAGS.get(flag, flag) for flag in flags)
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(bert.POOLINGS):
        raise WeightsError(f"its pooling ({format_list(modes)}) is not supported")
    if prefix and not settings.get("include_prompt", True):
        raise WeightsError("its pooling leaves out the prompt, which is not supported")
    return modes
