"""Readers for checkpoints that other tools quantized. They keep the weights' values."""
