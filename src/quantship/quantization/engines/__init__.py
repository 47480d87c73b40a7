"""Other people's quantizers, each run by a script in a pinned environment of its own."""

from dataclasses import dataclass
from pathlib import Path

from quantship.system.environments import Environment


@dataclass(frozen=True)
class Engine:
    name: str
    method: str
    bits: tuple[int, ...]
    symmetric: bool
    needs_cuda: bool
    families: tuple[str, ...]

    @property
    def environment(self) -> Environment:
        return Environment(self.name, Path(__file__).with_name(f"{self.name}.lock"))

    @property
    def script(self) -> Path:
        return Path(__file__).with_name(f"run_{self.name.replace('-', '_')}.py")


_LLAMAS = ("llama", "mistral", "qwen2")
ENGINES = {
    "autoawq": Engine("autoawq", "awq", (4,), False, False, (*_LLAMAS, "qwen3")),
    "auto-gptq": Engine("auto-gptq", "gptq", (4, 8), True, True, _LLAMAS),
}
