"""The index of format 2: a footer in each data file, and one file that says which of them holds each shard."""
