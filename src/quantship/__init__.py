"""Turn a LoRA fine-tune into a quantized checkpoint that is proven to serve.

The names here are the whole public interface. Every module is private.
"""

from quantship.api import plan, run
from quantship.errors import QuantshipError, RefusedError

__all__ = ["QuantshipError", "RefusedError", "plan", "run"]
