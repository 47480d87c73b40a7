"""Tell a config's bookkeeping from options that may change what an adapter computes."""

import re
from collections.abc import Collection
from pathlib import Path

from quantship.errors import Problem, refuse_any
from quantship.lora.adapter import BY_HAND, CONFIG, LoraSettings
from quantship.lora.trainers import TRAINERS
from quantship.system.text import listed, shortened

# These describe a run. They decide when they end a name, as in `lora_lr`.
_BOOKKEEPING = """version name id uuid hash sha commit branch url path dir file date time timestamp
at by author owner user team project experiment run job tag tags note notes comment description
license metadata meta info source framework library trainer stage step steps epoch epochs iteration
seed lr rate dropout decay warmup optimizer scheduler loss accuracy metric metrics dataset datasets
data samples batch checkpointing logging device gpus seq sequence created trained saved cache wandb
tensorboard""".split()
_ARITHMETIC = """use enable enabled apply scale scaling scaled alpha rank ranks layout transpose
transposed order interleaved merge merged fused init initialization bias weight weights factor
multiplier gain gate norm activation quant quantization bits rope config layer layers replication
shared tied variant mode type method tokens experts""".split()
_TRAINERS = [trainer.name.lower() for trainer in TRAINERS]


def check_unknown_keys(folder: Path, settings: LoraSettings, ignore: Collection[str]) -> list[str]:
    """Refuse the unknown keys that may change the arithmetic. Return a note on the rest."""
    unknown = {key: value for key, value in settings.unknown.items() if key not in ignore}
    refuse_any(
        Problem(
            f"quantship cannot honour `{key}: {shortened(str(value), 60)}`",
            str(folder / CONFIG),
            f"{BY_HAND} If it changes nothing, add `ignore: [{key}]`.",
        )
        for key, value in unknown.items()
        if may_change_arithmetic(key, value)
    )
    names = listed((f"`{key}`" for key in unknown), most=8)
    return (
        [f"{CONFIG} has {names}, which quantship does not know and leaves aside"] if names else []
    )


def may_change_arithmetic(key: str, value: object) -> bool:
    """Judge by the name, and where that says nothing, take only text to be harmless."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", key).lower())
    is_adapters = any(word.endswith(("lora", "dora")) for word in words)
    if words and words[-1] in _BOOKKEEPING and not (words[0] == "use" and is_adapters):
        return False
    if is_adapters or not set(words).isdisjoint(_ARITHMETIC):
        return True
    is_text = all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
    return not is_text and set(words).isdisjoint((*_BOOKKEEPING, *_TRAINERS))
