"""Hugging Face's Trainer. All of its private names are in this folder."""
