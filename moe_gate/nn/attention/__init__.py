"""Attention layers whose heads or blocks of keys are experts, and their key-value cache."""
