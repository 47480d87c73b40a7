"""verl."""

from quantship.lora.trainers.entry import Trainer

TRAINER = Trainer("verl")
