local key, is_conditional, expected, value, most_bytes = unpack(ARGV)
local held = redis.call('HGET', rendezvous, key) or ''
if get('state') ~= 'running' or (is_conditional == '1' and held ~= expected) then return held end
local function size(text) return text == '' and 0 or #text + #key + 64 end
local bytes = (get('rendezvous_bytes') or 0) + size(value) - size(held)
if bytes > tonumber(most_bytes) then return false end
redis.call('HSET', meta, 'rendezvous_bytes', bytes)
if value == '' then redis.call('HDEL', rendezvous, key) else redis.call('HSET', rendezvous, key, value) end
return value
