"""What the steps share: their contract with the runner, and their common options."""
