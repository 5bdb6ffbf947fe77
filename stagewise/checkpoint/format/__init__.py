"""What a checkpoint looks like on storage, and how to write and read its bytes."""
