from safestep.watch.endings import note_error_in_save as note_error
from safestep.watch.endings import note_save

__all__ = ["note_error", "note_save"]
