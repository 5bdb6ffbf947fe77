"""Tokenizers: one interface over three libraries, and finding the files of one."""
