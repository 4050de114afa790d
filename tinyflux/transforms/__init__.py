"""Differentiation of functions of trees."""
