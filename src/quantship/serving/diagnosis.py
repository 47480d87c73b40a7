"""The cause of a failure in vLLM's log, and what to do about it."""

import re
from pathlib import Path

from quantship.errors import FailedError, Problem, QuantshipError, TransientError

_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception): .+|\berror: .+|\bValue error, .+")
_ECHO = re.compile(r"validation errors? for|See root cause|See stack trace", re.IGNORECASE)
_ALIGN = "Add an `align` step before this one. `quantship inspect` shows what it would do."
# By the cause's wording. These may pass at another attempt.
_PASSING = {
    r"already in use": "Another program took the port.",
    r"out of memory|Free memory on device|No available memory": (
        "Stop other work on the GPU, or lower `--gpu-memory-utilization` in `args`."
    ),
}
_LASTING = {
    r"desc_act|activation ordering": "Run `dequantize`, then `quantize`.",
    r"attention heads|is not divisible by \d": "Choose a size that `quantship inspect` allows.",
    r"not aligned|exceeds dimension size|group.size": _ALIGN,
    r"sym=False|Unsupported quantization config": _ALIGN,
    r"supported in vLLM until|are not supported for now|trust_remote_code|custom code": (
        f"For Baichuan and Qwen: {_ALIGN} Otherwise set `command` to a vLLM that serves this "
        "architecture, or put `--trust-remote-code` in `args` if you trust its code."
    ),
    r"absmax|bitsandbytes": "This is a bitsandbytes checkpoint. Run `dequantize`, then `quantize`.",
    r"not initialized from checkpoint|no module or parameter named|KeyError": (
        "The tensors and the config disagree. `quantship inspect` says where, and whether "
        "`align` repairs it."
    ),
    r"unrecognized arguments|invalid choice|expected one argument": (
        "Check `args` and `command` against this vLLM's `serve --help`."
    ),
    r"chat template": "Add chat_template.jinja to the base model's folder.",
    r"capability|no kernel image": "Quantized kernels need compute capability 7.5 or more.",
}


def diagnose(event: str, log: Path) -> QuantshipError:
    """Of the errors in the log, the first is the cause and the rest are its echoes."""
    lines = [line for line in log.read_text(errors="replace").splitlines() if "WARNING" not in line]
    cause = ""
    for number, line in enumerate(lines):
        if (found := _ERROR_LINE.search(line)) and not _ECHO.search(line):
            cause = found[0].partition(" [type=")[0].strip()
            if cause.endswith(":"):  # the reasons follow, one a line
                reasons = (x.rpartition("] ")[2].strip() for x in lines[number + 1 :][:8])
                cause = " ".join([cause, *(x for x in reasons if "cannot implement" in x)])
            break
    message = f"{event}: {cause[:500]}" if cause else event
    for kind, remedies in ((TransientError, _PASSING), (FailedError, _LASTING)):
        for pattern, remedy in remedies.items():
            if re.search(pattern, cause, re.IGNORECASE):
                return kind(Problem(message, remedy=remedy))
    return FailedError(Problem(message, remedy="vLLM's whole output is in the step's log."))
