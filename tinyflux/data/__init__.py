"""Batches of data."""

from tinyflux.data.loader import DataLoader
