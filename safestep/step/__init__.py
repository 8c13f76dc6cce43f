"""The guarded step, for every framework. Imports torch and no framework."""
