"""Running a model through transformers with only one block in memory."""
