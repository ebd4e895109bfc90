"""`optimize`, and the stand-ins that run whole transformers on our operators."""
