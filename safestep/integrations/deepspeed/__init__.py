"""DeepSpeed. The private names that guard and load a model are all in this folder."""
