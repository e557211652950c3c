local key, is_conditional, expected, value = unpack(ARGV)
local held = redis.call('HGET', rendezvous, key) or ''
if get('state') ~= 'running' or (is_conditional == '1' and held ~= expected) then return held end
if value == '' then redis.call('HDEL', rendezvous, key) else redis.call('HSET', rendezvous, key, value) end
return value
