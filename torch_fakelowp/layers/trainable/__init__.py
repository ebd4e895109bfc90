"""Layers that keep their float weights, and compute as their packed forms would."""
