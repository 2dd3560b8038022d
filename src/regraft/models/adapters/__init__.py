"""LoRA, quantization, and models that share base weights."""
