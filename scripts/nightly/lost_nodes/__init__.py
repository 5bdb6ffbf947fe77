"""Jobs on separate hosts that lose and gain nodes. Run `cases` and `soak` as modules, from the repository's root."""
