"""Turns a model's float layers into packed ones."""
