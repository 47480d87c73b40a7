"""MLX-LM."""

from quantship.lora.trainers.entry import Trainer

TRAINER = Trainer("MLX-LM")
