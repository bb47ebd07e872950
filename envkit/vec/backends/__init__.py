"""Where shards run. A back end carries requests and results, and knows nothing of episodes."""
