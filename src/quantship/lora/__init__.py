"""LoRA adapters: understanding them from their headers, and folding them into a base."""
