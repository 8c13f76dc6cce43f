"""Stalls and deaths. ``lifecycle`` starts and stops the watch for both."""
