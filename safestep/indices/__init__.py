"""Checks each lookup on the device, and keeps what it finds for the vote."""
