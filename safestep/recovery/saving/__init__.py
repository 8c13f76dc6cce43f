"""What goes around a save: its marker, the warnings before it, and rotation after it."""
