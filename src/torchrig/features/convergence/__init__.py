"""Whether a change still learns as well: runs over seeds, and the verdict on their `curves`."""
