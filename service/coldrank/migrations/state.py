"""From state format 1 to 2, which adds named records and stores new events as Arrow.

Each is one atomic step, so a process that is killed leaves the state wholly in one format or the other.
"""

# Format 1 did not say when a user was deleted, and left their events in place. The record `migrated` stands in for the
# position of each such deletion, and `deleted` has them erased.
SQLITE = (
    "CREATE TABLE records (name TEXT PRIMARY KEY, body BLOB)",
    "INSERT INTO records SELECT 'migrated', CAST(head AS BLOB) FROM state",
    "INSERT INTO records SELECT 'deleted', CAST(head AS BLOB) FROM state",
    "PRAGMA user_version = 2",
)
REDIS = """
if redis.call('HGET', KEYS[1], 'format') == '1' then
    local head = redis.call('HGET', KEYS[1], 'head')
    redis.call('HSET', KEYS[#KEYS], 'migrated', head, 'deleted', head)
    redis.call('HSET', KEYS[1], 'format', 2)
end
"""
