"""What the caller and the shards share: each env's state, and its rows of actions and results."""
