"""Who owns each name: layouts, planning, the name-preserving split and tied weights."""
