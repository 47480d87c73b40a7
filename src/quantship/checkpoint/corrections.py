"""Where a trainer's save misstates its model, and how it is read so that it is that model.

The files stay as they are. Any step that writes a checkpoint writes the corrected one.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from quantship.checkpoint.conventions import Config, find_embedding_and_head
from quantship.checkpoint.folder import Folder
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import refusal

Tensors = Mapping[str, StoredTensor]

TIED = "tie_word_embeddings"
# A config that does not say is tied, since transformers leaves out only that value. Configs of
# these types are also written by hand, and their classes do not tie.
_UNTIED_UNLESS_STATED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "phi3")
_SAMPLE_BYTES, _CHUNK_BYTES = 2**18, 2**24
# Those of torch.compile, FSDP and activation checkpointing, which wrap a module at any depth.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Those of DistributedDataParallel and DeepSpeed, Lightning, and TRL's model with a value head.
_OUTER_WRAPPERS = ("module.", "_forward_module.", "pretrained_model.")
_VALUE_HEAD = re.compile(r"(^|\.)v_head\.summary\.(weight|bias)$")


@dataclass(frozen=True)
class Correction:
    code: Literal["wrappers", "bare names", "value head", "own head"]
    fault: str  # what the files have
    change: str  # in the imperative
    is_pickled: bool = False  # vLLM looks for a head only in the headers of safetensors files

    def __str__(self) -> str:
        return f"{self.fault}, so steps {self.change}"


@dataclass(frozen=True)
class Corrected:
    config: Config
    tensors: Tensors
    corrections: tuple[Correction, ...] = ()

    def having(self, correction: Correction, tensors: Tensors) -> "Corrected":
        return Corrected(self.config, tensors, (*self.corrections, correction))


def corrected(folder: Folder, config: Config, stored: Tensors) -> Corrected:
    """A folder's config and tensors, as those of the model that was trained."""
    found = Corrected(config, stored)
    for correct in (_without_value_head, _without_wrappers, _with_decoder_prefix, _with_own_head):
        found = correct(folder, found)
    return found


def _without_value_head(folder: Folder, found: Corrected) -> Corrected:
    """PPO's critic is no part of the model, unless the model's own code says otherwise."""
    head = [name for name in found.tensors if "v_head" in name and _VALUE_HEAD.search(name)]
    if not head or found.config.get("auto_map"):
        return found
    fault = "it holds a value head, `v_head`, that its class has no place for"
    kept = {name: tensor for name, tensor in found.tensors.items() if name not in head}
    return found.having(Correction("value head", fault, "leave the value head out"), kept)


def _without_wrappers(folder: Folder, found: Corrected) -> Corrected:
    every = "\n".join(found.tensors)
    is_wrapped = "_orig_mod." in every or "_wrapped_module." in every  # far quicker than a search
    wrappers = [match[0] for match in _INNER_WRAPPERS.finditer(every)] if is_wrapped else []
    names = [_INNER_WRAPPERS.sub("", name) if wrappers else name for name in found.tensors]
    while outer := next((w for w in _OUTER_WRAPPERS if all(n.startswith(w) for n in names)), ""):
        names, wrappers = [name.removeprefix(outer) for name in names], [*wrappers, outer]
    if not wrappers:
        return found
    tensors = dict(zip(names, found.tensors.values(), strict=True))
    named = " and ".join(f"`{wrapper}`" for wrapper in dict.fromkeys(wrappers))
    if len(tensors) < len(names):
        cause = f"some tensors are stored both with and without {named} in their names"
        raise refusal(cause, folder.label, "The folder mixes two saves. Save the model again.")
    fault = f"training left {named} in its tensors' names"
    return found.having(Correction("wrappers", fault, f"remove {named} from the names"), tensors)


def _with_decoder_prefix(folder: Folder, found: Corrected) -> Corrected:
    """A decoder that was saved alone, under the config of the model that generates."""
    is_causal = "ForCausalLM" in str(found.config.get("architectures"))
    is_plain = "modules.json" not in folder.names and not found.config.get("quantization_config")
    if not (is_causal and is_plain and "embed_tokens.weight" in found.tensors):
        return found
    if found.config.get("auto_map") or any(name.startswith("model.") for name in found.tensors):
        return found
    tensors = {
        name if name.startswith("lm_head.") else f"model.{name}": tensor
        for name, tensor in found.tensors.items()
    }
    fault = "its tensors' names lack the `model.` that its class has"
    return found.having(Correction("bare names", fault, "put `model.` before the names"), tensors)


def _with_own_head(folder: Folder, found: Corrected) -> Corrected:
    """transformers and vLLM both use a stored head that differs, whatever the config says."""
    tables = tied_tables(found.config, found.tensors)
    packed = (found.tensors.get(f"lm_head.{part}") for part in ("qweight", "weight_packed"))
    head = tables[1] if tables else next(filter(None, packed), None)
    if not head or not _is_tied(found.config):
        return found
    if tables and are_equal(folder, *tables, by_sample=True):
        return found
    config = {**found.config, TIED: False}
    for key in ("text_config", "llm_config"):
        if isinstance(nested := config.get(key), dict) and TIED in nested:
            config[key] = {**nested, TIED: False}
    fault = "its stored `lm_head` differs from the embedding that its config ties it to"
    change = f"use the stored head, and set `{TIED}: false`"
    correction = Correction("own head", fault, change, head.file.endswith(".bin"))
    return Corrected(config, found.tensors, (*found.corrections, correction))


def _is_tied(config: Config) -> bool:
    levels = (config, config.get("text_config"), config.get("llm_config"))
    settings = (level.get(TIED) for level in levels if isinstance(level, dict))
    usual = config.get("model_type") not in _UNTIED_UNLESS_STATED
    return bool(next((value for value in settings if value is not None), usual))


def tied_tables(config: Config, tensors: Tensors) -> tuple[StoredTensor, StoredTensor] | None:
    """The embedding and the head, if both are stored although the config ties them."""
    modules = find_embedding_and_head(tensors) if _is_tied(config) else None
    if not modules or f"{modules[1]}.weight" not in tensors:
        return None
    embedding, head = (tensors[f"{module}.weight"] for module in modules)
    is_a_head = embedding.info.shape == head.info.shape or modules[1].endswith("lm_head")
    return (embedding, head) if is_a_head else None


def are_equal(folder: Folder, one: StoredTensor, other: StoredTensor, by_sample: bool) -> bool:
    """Whether two tensors have the same bytes. A sample is their start, middle and end."""
    if one == other:  # a .bin file stores tied tensors once
        return True
    if one.info != other.info or one.span != other.span:
        return False
    step = _SAMPLE_BYTES if by_sample else _CHUNK_BYTES
    starts = [*range(0, one.span, step)]
    if by_sample and len(starts) > 3:
        starts = [0, one.span // 2, one.span - step]
    with folder.open(one.file) as ours, folder.open(other.file) as theirs:
        for start in starts:
            ours.seek(one.offset + start)
            theirs.seek(other.offset + start)
            if ours.read(size := min(step, one.span - start)) != theirs.read(size):
                return False
    return True
