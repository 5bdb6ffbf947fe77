"""The models of torchtitan, to and from the names and files of Hugging Face."""
