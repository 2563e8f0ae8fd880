"""Helpers that have no knowledge of images, models or releases."""
