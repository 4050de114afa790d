"""Tensor, the tape, and the few ops that the tape itself needs."""
