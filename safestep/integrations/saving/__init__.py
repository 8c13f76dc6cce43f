"""Gives the frameworks' own saves a marker, and their requests for the latest a complete one."""
