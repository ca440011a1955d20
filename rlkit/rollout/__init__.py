"""Private. Running envs against a policy, on asyncio or trio: episodes, groups and batches."""
