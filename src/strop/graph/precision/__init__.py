"""Give some of a model's products a narrower precision. This runs after the passes and before fusion."""
