"""Turns the specs of a family into a flat list of ops."""
