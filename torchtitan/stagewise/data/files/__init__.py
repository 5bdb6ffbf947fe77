"""Local data files: which ones a path stands for, and the documents in each."""
