from safestep.runtime import has_asked

__all__ = ["has_asked"]
