"""Checkpoint formats, one file each, and loading them into trees."""
