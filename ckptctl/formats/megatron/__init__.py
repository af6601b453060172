"""Megatron-LM and Megatron Bridge: `iter_NNNNNNN/` or `release/`, and two pointers beside them."""
