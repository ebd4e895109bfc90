"""The mode in which torch's operators are exact. Its table is in csrc/ops/exact."""
