"""What the prefix cache holds, which hits and loads it owes, and what it may evict."""
