"""Finds, reads and replaces a checkpoint's files, and checks their tensors against a model."""
