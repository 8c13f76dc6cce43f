"""Lightning, in either namespace. All of its private names are in this folder."""
