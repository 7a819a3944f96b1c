"""Where each byte of a cache is: specs, shards, block tables and the copy planner."""
