local stage, slot, token, lease_ms = unpack(ARGV)
if get('state') ~= 'running' or not holds(stage, slot, token) then return false end
redis.call('ZADD', queues[stage], now() + lease_ms, slot)
return true
