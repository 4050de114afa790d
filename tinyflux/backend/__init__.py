"""Devices, and the optional packages that some features need."""
