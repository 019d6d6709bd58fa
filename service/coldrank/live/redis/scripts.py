"""The layout of the state in Redis, and the Lua that reads and changes it.

Redis runs a script alone and logs it whole, but never rolls one back. So each makes its checks before its first write,
and its first line has Redis refuse it beforehand when memory is short, unless it says `allow-oom` or `no-writes`.
"""

from coldrank.migrations import state as migration

VERSION = 2
_NAMES = (
    "state",  # hash: format, id, head, its writer, events ever stored, seen, released
    "lock",  # string: the token of whoever may write
    "writers",  # hash: writer -> the last position that it wrote
    "rows",  # hash: entity and key -> body
    "order",  # sorted set: entity and key, by the position of their last write
    "index",  # sorted set: "end size events-up-to-end arrived" of each batch, by its end
    "payloads",  # hash: a batch's end -> payload
    "ids",  # hash: a batch's end -> JSON list of the event ids that expire with it
    "marks",  # hash: event id -> mark
    "records",  # hash: name -> body
)
KEYS = [f"coldrank:{name}" for name in _NAMES]
LOCK = "coldrank:lock"

OPEN = f"""#!lua flags=allow-oom
if redis.call('EXISTS', unpack(KEYS)) == 0 then
    redis.call('HSET', KEYS[1], 'format', {VERSION}, 'id', ARGV[1], 'head', 0, 'writer', '', 'events', 0,
        'seen', 0, 'released', 0)
end
{migration.REDIS}
return redis.call('HMGET', KEYS[1], 'format', 'id')
"""

# A caller names the store, and the last write that it knows of. A writer never writes again to a store that has lost
# a write of its own, so `writers` shows the loss even after others have written past that position.
_PRELUDE = f"""
local {", ".join(_NAMES)} = unpack(KEYS)
local call = redis.call
local function field(name) return call('HGET', state, name) end
if field('id') ~= ARGV[1] then return redis.error_reply('COLDRANK replaced') end
if field('format') ~= '{VERSION}' then return redis.error_reply('COLDRANK format') end
if tonumber(call('HGET', writers, ARGV[2]) or 0) < tonumber(ARGV[3]) then return redis.error_reply('COLDRANK older') end
local batches = call('ZCARD', index)
if call('HLEN', rows) ~= call('ZCARD', order) or call('HLEN', payloads) ~= batches or call('HLEN', ids) ~= batches then
    return redis.error_reply('COLDRANK damaged')
end
local args = {{}}
for at = 4, #ARGV do args[at - 3] = ARGV[at] end

local function chunked(command, key, values, first, last)  -- Lua unpacks only so many values at once
    local replies = {{}}
    for at = first or 1, last or #values, 1000 do
        local reply = call(command, key, unpack(values, at, math.min(at + 999, last or #values)))
        if type(reply) == 'table' then for _, each in ipairs(reply) do replies[#replies + 1] = each end end
    end
    return replies
end
local function entries(after, count)
    return call('ZRANGE', index, '(' .. after, '+inf', 'BYSCORE', 'LIMIT', 0, count)
end
local function keep(first, last)
    for at = first, last, 2 do
        local name, body = args[at], args[at + 1]
        if body == '' then call('HDEL', records, name) else call('HSET', records, name, body) end
    end
end
local function unwritten() return string.match(call('INFO', 'persistence'), 'aof_buffer_length:(%d+)') end
"""


def _script(flags: str, body: str) -> str:
    """It answers with the head, the head's writer, and what the body returns. A body refuses with `nil, reason`."""
    return f"""#!lua flags={flags}{_PRELUDE}
local result, refusal = (function() {body} end)()
if refusal then return redis.error_reply('COLDRANK ' .. refusal) end
return {{field('head'), field('writer'), result or false}}
"""


STANDING = _script(
    "no-writes",
    """
    local released = field('released')
    return {field('events'), released, entries(released, 1)[1] or false, entries(field('seen'), 1)[1] or false}
    """,
)
ROWS = _script("no-writes", "return chunked('HMGET', rows, args)")
MARKS = _script("no-writes", "return chunked('HMGET', marks, args)")
RECORD = _script("no-writes", "return call('HGET', records, args[1])")
UNWRITTEN = _script("no-writes", "return tonumber(unwritten() or 0)")

# The rows of whole writes after a position, about `count` of them, and the position that they reach.
CHANGED = _script(
    "no-writes",
    """
    local after, count = '(' .. args[1], args[2]
    local last = call('ZRANGE', order, after, '+inf', 'BYSCORE', 'LIMIT', count, 1, 'WITHSCORES')[2] or field('head')
    local names = call('ZRANGE', order, after, last, 'BYSCORE')
    return {last, table.concat(names), chunked('HMGET', rows, names)}
    """,
)

BATCHES = _script(
    "no-writes",
    """
    local page, room = {}, tonumber(args[3])
    for at, entry in ipairs(entries(args[1], args[2])) do
        page[at] = {entry, call('HGET', payloads, string.match(entry, '%d+'))}
        room = room - #page[at][2]
        if room < 0 then break end
    end
    return page
    """,
)

# A full Redis must still give the lock to the learner, which is what makes room.
ACQUIRE = _script(
    "allow-oom", "return call('GET', lock) == args[1] or call('SET', lock, args[1], 'NX', 'PX', args[2]) ~= false"
)

_APPEND = """
    local token, writer, before, head, size, arrived, payload, new_ids, row_count, mark_count = unpack(args, 1, 10)
    if call('HGET', writers, writer) == head then return end  -- the client sent it again, for want of a reply
    if call('GET', lock) ~= token or field('head') ~= before then return nil, 'fenced' end
    call('HLEN', marks)  -- these fail now, and not halfway, if a key is of another type
    call('HLEN', records)
    for _, command in ipairs({{'HSET', rows, '', ''}, {'ZADD', order, 0, ''}, {'DEL', lock}}) do
        if not redis.acl_check_cmd(unpack(command)) then return nil, 'forbidden' end
    end

    local last_row, scored, events = 10 + 2 * row_count, {}, field('events') + size
    for at = 11, last_row, 2 do scored[at - 10], scored[at - 9] = head, args[at] end
    chunked('HSET', rows, args, 11, last_row)
    chunked('ZADD', order, scored)
    chunked('HSET', marks, args, last_row + 1, last_row + 2 * mark_count)
    keep(last_row + 2 * mark_count + 1, #args)
    if size ~= '0' then
        call('ZADD', index, head, string.format('%s %s %d %s', head, size, events, arrived))
        call('HSET', payloads, head, payload)
        call('HSET', ids, head, new_ids)
    end
    call('HSET', writers, writer, head)
    call('HSET', state, 'head', head, 'writer', writer, 'events', events)
    call('DEL', lock)
    """
APPEND = _script("", f"if not unwritten() then return nil, 'volatile' end {_APPEND}")
APPEND_WITHOUT_AOF = _script("", _APPEND)

# Records without a write. A checkpoint is what lets events expire, so a full Redis must take one too.
KEEP = _script("allow-oom", "if call('GET', lock) ~= args[1] then return nil, 'fenced' end keep(2, #args)")

REWRITE = _script(
    "allow-oom",
    """
    if call('GET', lock) ~= args[1] then return nil, 'fenced' end
    if call('HEXISTS', payloads, args[2]) == 1 then call('HSET', payloads, args[2], args[3]) end
    """,
)

# Expires the oldest batches that are due, about `room` events of them, and tells whether there may be more.
RELEASE = _script(
    "allow-oom",
    """
    local token, seen, released, arrived_before, room = unpack(args)
    if call('GET', lock) ~= token then return nil, 'fenced' end
    released = math.max(field('released'), released)
    call('HSET', state, 'seen', math.max(field('seen'), seen), 'released', released)
    while tonumber(room) > 0 do
        local entry = entries(0, 1)[1] or ''
        local last, size, arrived = string.match(entry, '(%d+) (%d+) %d+ (.+)')
        if not last or tonumber(last) > released or tonumber(arrived) >= tonumber(arrived_before) then return false end
        chunked('HDEL', marks, cjson.decode(call('HGET', ids, last)))
        call('HDEL', ids, last)
        call('HDEL', payloads, last)
        call('ZREM', index, entry)
        room = room - size
    end
    return true
    """,
)
