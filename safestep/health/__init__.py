"""Checks for runs that go wrong with a finite loss. See docs/health.md."""
