"""Gives the frameworks' own saves a marker, and their requests for the latest a whole one."""
