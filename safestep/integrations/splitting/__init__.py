"""Does a micro-batch again in parts. It imports no framework: see ``out_of_memory.py``."""
