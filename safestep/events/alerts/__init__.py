"""Hands incidents to the user's hooks: ``on_incident`` functions, and ``alert_command``."""
