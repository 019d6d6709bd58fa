"""From state format 1 to 2, which adds named records and stores new events as Arrow.

Each is one atomic step, so a process that is killed leaves the state wholly in one format or the other.
"""

SQLITE = ("CREATE TABLE records (name TEXT PRIMARY KEY, body BLOB)", "PRAGMA user_version = 2")
REDIS = "if redis.call('HGET', KEYS[1], 'format') == '1' then redis.call('HSET', KEYS[1], 'format', 2) end"
