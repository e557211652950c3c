local stage, limit, lease_ms, token_prefix = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
if get('state') ~= 'running' then return {} end
local queue, time = queues[stage], now()
local FIRST_TIME = 1e12

local slots = redis.call('ZRANGE', queue, '-inf', FIRST_TIME, 'BYSCORE', 'LIMIT', 0, limit)
for _, slot in ipairs(redis.call('ZRANGE', queue, FIRST_TIME, time, 'BYSCORE')) do
  table.insert(slots, slot)
end
table.sort(slots, function(a, b) return tonumber(a) < tonumber(b) end)

local claims = {}
for index = 1, math.min(limit, #slots) do
  local slot = slots[index]
  local token, expiries = token_prefix .. '.' .. slot, 0
  if redis.call('HSET', leases, slot, token) == 0 then
    expiries = redis.call('HINCRBY', setbacks, 'expired:' .. slot, 1)
  end
  redis.call('ZADD', queue, time + lease_ms, slot)
  claims[index] = {
    slot, token, expiries, redis.call('HGET', pending, slot) or '', get('policy') or ''}
end
return claims
