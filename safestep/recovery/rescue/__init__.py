"""Saves the last completed step of a job that is failing, on one rank if need be."""
