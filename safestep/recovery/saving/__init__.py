"""What goes around a save, and the choice of the latest checkpoint that every host has."""
