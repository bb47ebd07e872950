"""Where shards live: in the caller, in processes, or in Ray actors."""
