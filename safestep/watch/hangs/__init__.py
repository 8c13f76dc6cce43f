"""A thread in each rank trades snapshots through the c10d store in a stall, and judges them."""
