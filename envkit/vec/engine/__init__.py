"""Running envs, wherever they are: the shard that steps them, and the supervisor that starts shards and waits."""
