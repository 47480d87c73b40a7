"""Reading a checkpoint one tensor at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from quantship.checkpoint.conventions import is_conv1d, is_unbiased
from quantship.checkpoint.corrections import TIED, are_equal, tied_tables
from quantship.checkpoint.description import ModelInfo, as_dense, describe, read_folder
from quantship.checkpoint.folder import local_folder
from quantship.checkpoint.formats import FORMATS
from quantship.checkpoint.formats.stacked import STACKS, dequantize_stack
from quantship.checkpoint.headers import StoredTensor, damaged
from quantship.checkpoint.packed import INPUT_SCALES
from quantship.checkpoint.schemes import Scheme
from quantship.errors import RefusedError, refusal


@dataclass(frozen=True)
class Rounding:
    """What a server rounds besides the weights, by module, with the scales that it reads."""

    inputs: Mapping[str, tuple[Scheme, torch.Tensor | None]]
    cache: Mapping[str, tuple[torch.Tensor, torch.Tensor]]  # of the keys and of the values
    queries: bool = False  # whether attention rounds them too, where it has an FP8 cache
    zero_points: Mapping[str, int] = field(default_factory=dict)  # of static, asymmetric inputs


@dataclass(frozen=True)
class DenseModel:
    """A model's plain weights, however they come about: read, dequantized or merged."""

    info: ModelInfo
    load: Callable[[str], torch.Tensor]  # a fresh tensor, in whatever type keeps its precision
    rounding: Rounding | None = None  # see model/rounding.py


def read_tensor(folder: Path, stored: StoredTensor) -> torch.Tensor:
    """Read one tensor into fresh memory. A mapped file's pages would stay resident to the end."""
    octets = torch.empty(stored.span, dtype=torch.uint8)
    with (folder / stored.file).open("rb") as stream:
        stream.seek(stored.offset)
        if stream.readinto(octets.numpy().data) != stored.span:
            raise damaged(folder / stored.file, "the file shrank while it was being read")
    values = octets.view(getattr(torch, stored.info.dtype))
    if stored.strides is None:
        return values.reshape(stored.info.shape)
    return values.as_strided(stored.info.shape, stored.strides).contiguous()


class Checkpoint:
    """A model folder. `notes` gathers whatever the data shows that the config did not."""

    def __init__(self, path: Path) -> None:
        folder = local_folder(path)
        found = read_folder(folder)
        self.path, self.info = path, describe(folder, found)
        self.notes = [*self.info.warnings, *map(str, found.corrections)]
        self._stored = found.tensors
        self._tables_to_compare = tied_tables(found.config, found.tensors)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def read(self, name: str) -> torch.Tensor:
        """A tensor just as it is stored."""
        if self._stored[name] in (self._tables_to_compare or ()):
            self._require_equal_tables()
        return read_tensor(self.path, self._stored[name])

    def _require_equal_tables(self) -> None:
        """The description compared only a sample of a tied head with the embedding."""
        tables = self._tables_to_compare
        if tables and not are_equal(local_folder(self.path), *tables, by_sample=False):
            cause = "some rows of its stored `lm_head` differ from the embedding that it is tied to"
            raise refusal(cause, self.path, f"Set `{TIED}: false` in config.json.")
        self._tables_to_compare = None

    def parts(self, module: str) -> Mapping[str, torch.Tensor]:
        return {part: self.read(f"{module}.{part}") for part in self.info.packed[module].parts}

    def input_scale(self, module: str) -> torch.Tensor | None:
        """A module's `input_scale` or `input_global_scale`, whichever tool's name it has."""
        packing = self.info.packed[module]
        if not (wanted := packing.scheme.input_scale):
            return None
        if not (part := next((part for part in INPUT_SCALES if part in packing.parts), None)):
            remedy = "The checkpoint is incomplete. Copy it again, or quantize it again."
            raise refusal(f"it has no `{wanted}`", f"{self.path}: {module}", remedy)
        scale = self.read(f"{module}.{part}").flatten()
        is_inverse = wanted == "input_global_scale" != part  # as ModelOpt stores NVFP4's
        return 1 / scale.float() if is_inverse else scale

    def cache_scales(self, attention: str) -> tuple[torch.Tensor, torch.Tensor]:
        """An attention module's scales for keys and for values. vLLM takes an absent one as 1."""

        def scale(role: str) -> torch.Tensor:
            own = f"{role}_scale"
            for part in (own, f"{role}_proj.{own}", f"qkv_proj.{own}", "kv_scale"):
                if f"{attention}.{part}" in self._stored:
                    return self.read(f"{attention}.{part}").flatten()
            return torch.ones(1)

        return scale("k"), scale("v")

    def dense(self) -> DenseModel:
        return DenseModel(as_dense(self.info, self.info.dtype), self._load_dense)

    def _load_dense(self, name: str) -> torch.Tensor:
        module, _, part = name.rpartition(".")
        packing = self.info.packed.get(module)
        if packing and packing.is_stacked and part in STACKS:
            return dequantize_stack(name, packing, self.read, self.note)
        if not packing or part != "weight":
            return self.read(name)
        try:
            if is_unbiased(self.info.config, module):
                self.require_zero(f"{module}.bias")
            weight = FORMATS[packing.format].dequantize(self.parts(module), packing, self.note)
        except RefusedError as error:
            problems = (problem.within(f"{self.path}: {module}") for problem in error.problems)
            raise RefusedError(*problems) from None
        return weight.T.contiguous() if is_conv1d(self.info.config, module) else weight

    def require_zero(self, bias: str) -> None:
        if bias in self._stored and self.read(bias).any():
            remedy = "Set `attention_bias` or `mlp_bias` in config.json, if the model has them."
            raise refusal("it has a bias, but the architecture has no place for one", remedy=remedy)
