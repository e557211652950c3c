-- After the last attempt the lease stays held, for the coordinator to submit a failed group.
local stage, slot, token, failed, attempts = unpack(ARGV)
if not holds(stage, slot, token) then return {'lost'} end
if failed == '1' and redis.call('HINCRBY', setbacks, 'failed:' .. slot, 1) >= tonumber(attempts) then
  return {'exhausted', redis.call('HGET', pending, slot) or ''}
end
redis.call('HDEL', leases, slot)
enqueue(stage, slot)
announce(stage)
return {'released'}
