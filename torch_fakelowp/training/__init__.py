"""Changes float weights so that they convert better."""
